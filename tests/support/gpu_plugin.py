"""`pytest -p support.gpu_plugin` has every device pass for a GPU, so that all kernels get a GPU's shapes."""

from support.devices import as_gpu

from tgd import Device

_start = Device.__init__


def _start_as_gpu(self, *args):
    _start(self, *args)
    self.info = as_gpu(self.info)


Device.__init__ = _start_as_gpu
