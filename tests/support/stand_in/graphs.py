"""The driver's graphs, and the capture of a stream's work as one."""

import ctypes
import struct
import threading
from ctypes import c_int, c_uint
from functools import partial
from types import SimpleNamespace

from support.stand_in.driver import CAPTURING, Status, destroy, enqueue, find, kernel, new, require

_RELAXED = 2


def _node_kernel(address):
    function, *sizes, shared, parameters, extra = struct.unpack("@L7ILL", ctypes.string_at(address, 56))
    return [kernel(function, sizes[:3], sizes[3:], shared, parameters, extra)]


def _in_order(graph):
    """Nodes that need not wait for each other run in the opposite order to that in which they were added."""
    return sorted(graph.nodes, key=lambda node: -node.depth)[::-1]


def _work_of(handle):
    return [run for node in _in_order(find(handle, "graph")) for run in node.work]


def cuGraphCreate(out, flags: c_uint):
    require(flags == 0)
    new(out, "graph", nodes=[], is_gone=False)


def _add_node(out, handle, dependencies, count, **fields):
    graph, earlier = find(handle, "graph"), (ctypes.c_ulong * count).from_address(dependencies) if count else ()
    after = [find(node, "node") for node in earlier]
    require(all(node.graph is graph for node in after))
    graph.nodes.append(
        new(out, "node", graph=graph, depth=1 + max((node.depth for node in after), default=0), **fields)
    )


def cuGraphAddKernelNode(out, handle, dependencies, count, parameters):
    _add_node(out, handle, dependencies, count, is_kernel=True, work=_node_kernel(parameters))


def cuGraphAddChildGraphNode(out, handle, dependencies, count, child):
    """The child is copied."""
    _add_node(out, handle, dependencies, count, is_kernel=False, work=_work_of(child))


def cuGraphInstantiateWithFlags(out, handle, flags):
    nodes = _in_order(find(handle, "graph"))
    new(out, "instance", work={id(node): node.work for node in nodes}, disabled=set(), nodes=nodes)


def _node_of(instance, handle, is_kernel=True):
    node = find(handle, "node")
    require(id(node) in instance.work and not node.graph.is_gone and node.is_kernel == is_kernel)
    return id(node)


def cuGraphExecKernelNodeSetParams(handle, node, parameters):
    instance = find(handle, "instance")
    instance.work[_node_of(instance, node)] = _node_kernel(parameters)


def cuGraphExecChildGraphNodeSetParams(handle, node, child):
    """The new child has to have the topology of the old one."""
    instance, work = find(handle, "instance"), _work_of(child)
    require(len(instance.work[key := _node_of(instance, node, is_kernel=False)]) == len(work))
    instance.work[key] = work


def cuGraphNodeSetEnabled(handle, node, is_enabled: c_uint):
    instance = find(handle, "instance")
    (instance.disabled.discard if is_enabled else instance.disabled.add)(_node_of(instance, node))


def cuGraphLaunch(handle, stream):
    instance = find(handle, "instance")
    enqueue(stream, *(run for node, work in instance.work.items() if node not in instance.disabled for run in work))


cuGraphDestroy, cuGraphExecDestroy = partial(destroy, "graph"), partial(destroy, "instance")


def cuStreamBeginCapture(handle, mode: c_int):
    stream = find(handle, "stream")
    require(0 <= mode <= _RELAXED)
    require(not stream.capture, Status.ILLEGAL_STATE)
    stream.capture = SimpleNamespace(mode=mode, thread=threading.get_ident(), work=[], is_invalid=False)
    CAPTURING.append(stream)


def cuStreamEndCapture(handle, out):
    stream = find(handle, "stream")
    require(capture := stream.capture, Status.ILLEGAL_STATE)
    require(capture.mode == _RELAXED or capture.thread == threading.get_ident(), Status.CAPTURE_WRONG_THREAD)
    stream.capture, CAPTURING[:] = None, [other for other in CAPTURING if other is not stream]
    require(not capture.is_invalid, Status.CAPTURE_INVALIDATED)
    new(out, "graph", nodes=[SimpleNamespace(depth=1, work=capture.work)], is_gone=False)
