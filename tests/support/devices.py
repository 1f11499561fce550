from tgd.runtime.devices import OPENCL_C, DeviceInfo

SMALL = DeviceInfo(
    name="small",
    kind="cpu",
    driver="none",
    formats=(OPENCL_C,),
    memory_total=64 << 20,
    max_allocation=32 << 20,
    alignment=128,
    compute_units=2,
    vector_width=8,
    max_work_group=256,
    max_work_items=(256, 256, 64),
    local_memory=32 << 10,
    max_argument_bytes=1024,
    has_float64=False,
)
