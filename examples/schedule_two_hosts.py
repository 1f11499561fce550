"""Drives two hosts through the schedule layer alone, as a compiler of your own would: no Tensor is involved.

The first host scales a vector, sends it straight to the second, and that one adds it to a running sum.
"""

import numpy as np

import tgd

SOURCE = """
__kernel void scale(__global float *x, float factor) { x[get_global_id(0)] *= factor; }
__kernel void add(__global float *sum, __global const float *x) { sum[get_global_id(0)] += x[get_global_id(0)]; }
"""
COUNT = 256

with tgd.local(hosts=2) as cluster:
    a, b = cluster.devices
    x, arrived, total = a.alloc(4 * COUNT), b.alloc(4 * COUNT), b.alloc(4 * COUNT)
    x.write(np.arange(COUNT, dtype=np.float32))
    total.write(np.zeros(COUNT, np.float32))

    launch = {"global_size": (COUNT,), "local_size": (64,)}
    items = [
        tgd.ExecItem.kernel(a.compile(SOURCE), "scale", [x, np.float32(2)], writes=[x], **launch),
        tgd.ExecItem.copy(arrived, x),
        tgd.ExecItem.kernel(b.compile(SOURCE), "add", [total, arrived], writes=[total], **launch),
    ]
    cluster.run(items)
    print("after run:   ", np.frombuffer(total.read(), np.float32)[:4])

    # Captured, the same items cost one small message to each host, and can be given other buffers.
    graph = cluster.capture(items)
    ones = a.alloc(4 * COUNT)
    ones.write(np.ones(COUNT, np.float32))
    for _ in range(3):
        graph.replay(buffers={x: ones})
    print("after replay:", np.frombuffer(total.read(), np.float32)[:4])
    print("bytes between the hosts:", cluster.stats()["peer_bytes"])
