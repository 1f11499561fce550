"""A plan as a JSON document, and that document as tables."""

from __future__ import annotations

from typing import Any

from rich.console import Console
from rich.table import Column, Table

from tgd.client.cluster import Cluster, Device
from tgd.client.cluster.events.host_names import short_names, shortened
from tgd.client.cluster.links import surveyed_pairs
from tgd.models.planning.planner import Plan
from tgd.models.planning.search import Option
from tgd.runtime.devices import format_bytes

Document = dict[str, Any]

_KINDS = {"single": "one device", "pipeline": "pipeline", "tensor": "tensor split", "mix": "pipeline of tensor splits"}


def describe(model: str, plan: Plan, cluster: Cluster) -> Document:
    names = short_names(device.host for device in cluster.devices)

    def name(device: Device) -> str:
        return shortened(str(device), names)

    def of_option(option: Option) -> Document:
        layout, forecast = option
        traffic = plan.costs.traffic(layout)
        return {
            "split": layout.kind,
            "front": list(map(name, layout.front)),
            "stages": [{"devices": list(map(name, group)), "layers": layers} for group, layers in layout.stages],
            "expected_tok_s": forecast.alone,
            "expected_total_tok_s": forecast.total,
            "token_messages": traffic.messages,
            "token_bytes": round(traffic.bytes),
        }

    def of_device(device: Device) -> Document:
        speed = plan.costs.speeds.get(device)
        return {
            "device": name(device),
            **{key: getattr(device, key) for key in ("host", "index", "name", "backend")},
            "memory_free": plan.free[device],
            "weight_bytes_s": speed and speed.rate,
            "crowding": speed and speed.crowding,
            "layers": sum(layers for group, layers in plan.chosen.layout.stages if device in group),
            "left_out": _why_left_out(plan, device),
        }

    def of_link(a: Device, b: Device) -> Document:
        link = plan.costs.link(a, b)
        return {"between": [name(a), name(b)], "delay_s": link.delay, "bytes_s": link.rate}

    best_of_kind = {option.layout.kind: option for option in reversed(plan.others)}
    best_of_kind.pop(plan.chosen.layout.kind, None)
    return {
        "version": 1,
        "model": model,
        "slots": plan.costs.work.slots,
        **of_option(plan.chosen),
        "devices": list(map(of_device, plan.free)),
        "links": [of_link(*pair) for pair in surveyed_pairs(list(plan.costs.speeds))],
        "alternatives": [of_option(option) for option in plan.others if option in best_of_kind.values()],
    }


def _why_left_out(plan: Plan, device: Device) -> str | None:
    if device in plan.chosen.layout.devices:
        return None
    if device not in plan.costs.speeds:
        return "it has too little memory free"
    if best := next((option for option in plan.others if device in option.layout.devices), None):
        share = best.forecast.score / plan.chosen.forecast.score
        if share > 1:
            return f"the best layout with it is only {share - 1:.1%} faster, and this one is simpler"
        return f"the best layout with it has {share:.0%} of this speed"
    return "it would add no speed"


def show(plan: Document) -> None:
    """Names come from others, so they are never read as markup."""
    devices = _table("device", "hardware", ">free", ">reads weights at", ">while all work", ">layers")
    for each in plan["devices"]:
        rate = each["weight_bytes_s"]
        rates = [f"{figure / 1e9:.3g} GB/s" for figure in (rate, rate / each["crowding"])] if rate else ["", ""]
        hardware = f"{each['name']}, {each['backend']}"
        devices.add_row(each["device"], hardware, format_bytes(each["memory_free"]), *rates, str(each["layers"]))
    links = _table("link", ">delay", ">bandwidth")
    for each in plan["links"]:
        figures = f"{each['delay_s'] * 1e3:.2f} ms", f"{each['bytes_s'] * 8 / 1e6:,.0f} Mbit/s"
        links.add_row(" - ".join(each["between"]), *figures)
    totals = [f">with {plan['slots']} slots"] * (plan["slots"] > 1)
    layouts = _table("", "split", "layers", ">a token sends", ">expected", *totals)
    for mark, each in (("chosen", plan), *(("", other) for other in plan["alternatives"])):
        stages = ", ".join(f"{stage['layers']} on {' + '.join(stage['devices'])}" for stage in each["stages"])
        if each["front"] != each["stages"][0]["devices"]:
            stages = f"the embedding on {' + '.join(each['front'])}, {stages}"
        rates = [f"{each[key]:,.1f} tok/s" for key in ("expected_tok_s", "expected_total_tok_s")[: 1 + len(totals)]]
        sent = f"{format_bytes(each['token_bytes'])} in {each['token_messages']:,} messages"
        layouts.add_row(mark, _KINDS[each["split"]], stages, sent if each["token_messages"] else "nothing", *rates)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    for table in (devices, links, layouts):
        if table.row_count:
            console.print(table, "")
    for each in plan["devices"]:
        if each["left_out"]:
            console.print(f"{each['device']} is left out: {each['left_out']}.")
    console.print("The expected speeds are estimates, for decoding after a short prompt.")


def _table(*headers: str) -> Table:
    columns = (Column(each.lstrip(">"), justify="right" if each.startswith(">") else "left") for each in headers)
    return Table(*columns, box=None, pad_edge=False)
