"""`tgd run`."""

from __future__ import annotations

import json
import re
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from tgd.cli.clusters import Hosts, Local, Timeout, open_cluster_with_progress
from tgd.cli.progress import Bars
from tgd.runtime.files.atomic import draft_of

if TYPE_CHECKING:
    from tgd.onnx.values import Array


def run(
    model: Annotated[Path, Argument(metavar="MODEL.onnx")],
    inputs: Annotated[
        list[str] | None, Option("--input", metavar="NAME=FILE.npy", help="Once for each of the model's inputs.")
    ] = None,
    output: Annotated[Path, Option(metavar="FOLDER", help="Where each output goes, as NAME.npy.")] = Path(),
    repeat: Annotated[int, Option(metavar="N", min=0, help="How many more calls to time after the first.")] = 3,
    split: Annotated[
        Literal["batch", "pipeline"] | None,
        Option(help="Give each device a part of the batch, or of the model. Default: the first, if it fits."),
    ] = None,
    hosts: Hosts = None,
    local: Local = None,
    timeout: Timeout = 10.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Run an ONNX model on the cluster, write its outputs, and print the timings."""
    try:
        from tgd.onnx.model import Model, read
        from tgd.onnx.ports import check_inputs
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from None

    # All that can be refused without a cluster is.
    started = time.perf_counter()
    with Bars() as bars:
        bars.report(f"reading {model.name}")
        parsed = read(model)
    files = _input_files(inputs or [], [*parsed.inputs, *parsed.defaulted])
    try:
        arrays = check_inputs({name: _read(path) for name, path in files.items()}, parsed.inputs, parsed.defaulted)
    except TypeError as error:
        raise ValueError(str(error)) from None
    paths = _output_files(output, list(parsed.outputs))
    if clashes := [path for path in paths.values() if path.exists() and any(map(path.samefile, files.values()))]:
        raise ValueError(f"{clashes[0]} is an input, and an output would replace it: give --output FOLDER")
    output.mkdir(parents=True, exist_ok=True)

    with open_cluster_with_progress(hosts, local, timeout) as cluster, Bars() as bars:
        bars.report("placing the weights")
        loaded = Model(parsed, cluster.devices, split)
        load, times = time.perf_counter() - started, []
        for number in range(1 + repeat):
            bars.report("timing runs" if number else "first run: sending weights, compiling", number, 1 + repeat)
            start = time.perf_counter()
            results = {name: tensor.numpy() for name, tensor in loaded(arrays).items()}
            times.append(time.perf_counter() - start)

    written = {name: _write(paths[name], array) for name, array in results.items()}
    first, *later = times
    figures = {"load_s": load, "first_run_s": first, "run_s": statistics.median(later) if later else None}
    if as_json:
        print(json.dumps({"outputs": written, "split": loaded.split, **figures}))
        return
    for name, entry in written.items():
        print(f"{name}: {entry['dtype']}{entry['shape']} in {entry['file']}")
    where = f"{len(loaded.devices)} devices, {loaded.split} split" if loaded.split else "1 device"
    replays = f" | run {1000 * statistics.median(later):.2f} ms, the median of {repeat}" if later else ""
    print(f"[{where} | load {load:.2f} s | first run, with sending and compiling, {first:.2f} s{replays}]")


def _input_files(options: list[str], names: list[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for option in options:
        # A name may hold "=", and so may a path.
        name = max((name for name in names if option.startswith(f"{name}=")), key=len, default=option.partition("=")[0])
        if not (path := option[len(name) + 1 :]):
            raise ValueError(f"--input takes NAME=FILE.npy, not {option!r}; the model's inputs are {', '.join(names)}")
        if name in files:
            raise ValueError(f"input {name!r} is given twice")
        files[name] = Path(path).expanduser()
    return files


def _read(path: Path) -> Array:
    import numpy as np

    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # which of many depends on where it is damaged
            raise ValueError(f"{path} is damaged, or not a .npy file of numbers: {error}") from None


def _output_files(folder: Path, names: list[str]) -> dict[str, Path]:
    """An output's name may be any text, such as `/head/Gemm_output_0`, and a file's may not."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.-]+", "_", name).strip("._-")[:60] or "output"
        while stem.casefold() in map(str.casefold, stems.values()):
            stem += f"_{len(stems)}"
        stems[name] = stem
    return {name: folder / f"{stem}.npy" for name, stem in stems.items()}


def _write(path: Path, array: Array) -> dict[str, Any]:
    import numpy as np

    array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # which .npy has no name for
    with draft_of(path) as file:
        np.save(file, array)
    return {"file": str(path), "dtype": array.dtype.name, "shape": list(array.shape)}
