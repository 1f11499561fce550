import json

import pytest
from support.daemons import assert_refused, run_tgd

from tgd.bench import report


def test_it_measures_everything_as_json_tables_and_a_plot(hosts, tmp_path, capsys):
    addresses = ",".join(f"{device.host}#0" for device in hosts)
    results = json.loads(
        run_tgd("bench", "--hosts", addresses, "--max-size", "8K", "--json", "--plot", tmp_path / "p.png").stdout
    )
    sections = ("latency", "client_copies", "device_copies", "collectives", "matmul", "training")
    assert [len(results[section]) for section in sections] == [3, 3, 9, 10, 3, 3]
    for row in results["collectives"]:
        load = {"all_reduce": 4 / 3, "broadcast": 1}.get(row["name"], 2 / 3)
        assert row["busbw_gb_s"] == pytest.approx(load * row["bytes"] / row["time_us"] / 1e3)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    report.show(results)
    assert "busbw GB/s" in capsys.readouterr().out


def test_a_plot_that_cannot_be_written_is_refused_first(tmp_path):
    assert_refused(run_tgd("bench", "--plot", tmp_path / "absent" / "p.png"), "cannot draw")
