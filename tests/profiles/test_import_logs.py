"""nccl-tests logs. Those written here follow its formulas, on a link of 100 GB/s."""

import codecs
import gzip
import itertools
import json
import re
from pathlib import Path

import pytest

from piper.errors import InputError
from profiles.importers import files
from profiles.importers.files import read_findings
from profiles.importers.findings import Hints

SHARED = Path(__file__).parents[3] / "shared" / "data" / "nccl-logs"
SIZES = (2**10, 2**20, 2**30)
HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong"


def microseconds(size):
    return round(20 + size / 1e5, 1)


def log(op="all_reduce", ranks=4, *, named=True, per_node=None, checked=True, sizes=SIZES):
    share = (ranks - 1) / ranks
    factor = {"all_reduce": 2 * share, "sendrecv": 1}.get(op, share)
    parts = 1 if op in ("all_reduce", "sendrecv") else ranks
    redop = "none" if op in ("all_gather", "alltoall") else "sum"
    wrong = "0" if checked else "N/A"
    in_place = "N/A" if op in ("alltoall", "sendrecv") else wrong
    lines = [f"# Collective test starting: {op}_perf"] if named else []
    for rank in range(ranks if per_node else 0):
        host = f"node{rank // per_node}"
        lines.append(f"#  Rank {rank} Group 0 Pid 7 on {host} device 0 [0x1b] NVIDIA H200")
    lines.append(HEADER)
    for size in sizes:
        rate = size / microseconds(size) / 1e3
        lines.append(
            f"{size:12} {size // 4 // parts:12} float {redop:>6}     -1 {microseconds(size):8} "
            f"{rate:6.2f} {rate * factor:6.2f} {wrong:>6} 1.0 1.00 1.00 {in_place:>6}"
        )
    return "\n".join([*lines, "# Avg bus bandwidth : 50.1", ""])


@pytest.fixture
def read(tmp_path):
    def read(content, name="run.log", **hints):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_findings(path, Hints(**hints))

    return read


def groups(findings):
    return list(dict.fromkeys((t.op, t.ranks, t.nodes) for t in findings.transfers))


def test_rows_give_bytes_and_out_of_place_seconds(read):
    found = read(log(per_node=2))
    assert groups(found) == [("all_reduce", 4, 2)]
    assert [t.bytes for t in found.transfers] == list(SIZES)
    assert [t.seconds for t in found.transfers] == pytest.approx([20e-6, 30.5e-6, 10757.4e-6])
    assert (found.device_name, found.notes) == ("NVIDIA H200", [])


def prefixed(text, prefix, inside=""):
    lines = (prefix + line.replace(" -1 ", f" -1{inside} ") for line in text.splitlines())
    return "\n".join(lines)


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "crcrlf": lambda text: text.replace("\n", "\r\r\n"),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "colours": lambda text: "\x1b]0;title\x07" + re.sub(r"\S+", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "tabs": lambda text: re.sub(" +", "\t", text),
    "mpirun": lambda text: prefixed(text, "[1,0]<stdout>:", "[1,0]<stdout>:"),
    "prterun": lambda text: prefixed(text, "[prterun-a-7@1,0]<stdout>: "),
    "srun": lambda text: prefixed(text, " 0: ", "0: "),
    "timestamps": lambda text: prefixed(text, "2031-02-03T04:05:06.7Z pod/a "),
    "a message in a row": lambda text: text.replace(
        " -1 ", " -1node0:7:7 [0] NCCL INFO Launch mode Parallel\n "
    ),
    "shown escapes": lambda text: re.sub(r"(?m)^(.*)$", r"^[[32m\1^[[0m^M", text),
    "utf-16 appended": lambda text: text[:99].encode() + text[99:].encode("utf-16"),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 ").encode("cp1252"),
    "bars": lambda text: re.sub(r"(?m)^ .*", lambda row: " | ".join(row[0].split()), text),
    "a command line": lambda text: "$ mpirun ./build/all_reduce_perf -b 1K\n" + text,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_was_saved(read, form):
    text = log(per_node=2)
    found = read(FORMS[form](text))
    assert (found.transfers, found.notes) == (read(text).transfers, [])


def wrapped(text, width, trim=str):
    pieces = [line[at : at + width] for line in text.split("\n") for at in range(0, 999, width)]
    return "\n".join(trim(piece) for piece in pieces if piece)


@pytest.mark.parametrize("trim", [str, str.rstrip])
def test_a_terminal_may_wrap_rows_at_any_column(read, trim):
    text = log("alltoall", named=False, per_node=2)
    for width in range(50, 90):
        assert read(wrapped(text, width, trim)).transfers == read(text).transfers, width


def test_a_number_cut_in_two_is_never_read_as_two(read):
    found = read(log(per_node=2).replace("10757.4", "107\n57.4"))
    assert [t.bytes for t in found.transfers] == list(SIZES[:2])


def test_statistics_of_iterations_do_not_shift_the_columns(read):
    text = re.sub(
        r"(\d +0|N/A)( |$)",
        r"\1 1.0 2.0 2.0 3.0 ",
        log("alltoall", named=False),
        flags=re.MULTILINE,
    )
    assert groups(read(text)) == [("all_to_all", 4, None)]


def report(time="time", results=SIZES):
    """As `-J` writes it, for two processes with four devices each."""
    devices = [
        {"rank": 4 * at, "group": 0, "hostname": f"node{at}", "device_info": "NVIDIA B200"}
        for at in range(2)
    ]
    rows = []
    for size in results:
        rate = size / microseconds(size) / 1e3
        timed = {time: microseconds(size), "alg_bw": rate, "bus_bw": rate * 7 / 8, "nwrong": 0.0}
        row = {"size": size, "count": size // 32, "type": "float", "redop": "none"}
        rows.append({**row, "root": "    -1", "out_of_place": timed, "in_place": timed})
    config = {"nthreads": 1, "ngpus": 4, "devices": devices}
    start = {"version": 1, "args": ["./build/all_gather_perf", "-g", "4"], "nccl_version": 22807}
    return json.dumps({**start, "config": config, "results": rows, "errors": ["no route"]})


def test_json_output_reads_as_its_log(read):
    found = read(report())
    assert found.transfers == read(log("all_gather", 8, per_node=4)).transfers
    assert (found.device_name, found.notes) == ("NVIDIA B200", [])


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter", "alltoall"])
def test_a_bare_table_gives_away_its_operation_and_ranks(read, op, ranks):
    found = read(log(op, ranks, named=False))
    assert groups(found) == [(op.replace("alltoall", "all_to_all"), ranks, None)]
    assert len(found.notes) == 2


def test_an_ambiguous_operation_is_not_guessed(read):
    text = log("all_gather", named=False, checked=False)
    with pytest.raises(InputError, match="could be all_gather or all_to_all. Give --op"):
        read(text)
    assert groups(read(text, op="AllToAll", nodes=2)) == [("all_to_all", 4, 2)]
    assert groups(read(text, name="allgather-4.txt")) == [("all_gather", 4, None)]
    with pytest.raises(InputError, match="not of all_reduce"):
        read(text, op="all_reduce")


def test_ambiguous_ranks_are_not_guessed(read):
    text = log(ranks=512)
    with pytest.raises(InputError, match=r"line 2: .* fits \d+ to \d+. Give --ranks"):
        read(text)
    assert groups(read(text, ranks=512)) == [("all_reduce", 512, None)]
    with pytest.raises(InputError, match="not 8. Correct --ranks"):
        read(text, ranks=8)


def test_what_the_log_says_wins_over_options(read):
    assert groups(read(log(per_node=4), op="all_gather", ranks=8, nodes=2)) == [
        ("all_reduce", 4, 1)
    ]


def test_a_shortened_device_list_does_not_shrink_the_group(read):
    text = re.sub(r"#  Rank ([2-9]|1\d) .*", "...", log(ranks=16, per_node=8))
    assert groups(read(text)) == [("all_reduce", 16, None)]


def test_each_test_of_a_log_stands_alone(read):
    found = read(log(per_node=4) + log("broadcast") + log("all_gather", 8, named=False))
    assert groups(found) == [("all_reduce", 4, 1), ("all_gather", 8, None)]
    assert "broadcast" in found.notes[0]


def test_cut_and_wrong_rows_are_left_out(read):
    text = log(per_node=4).replace("     0 1.0", "     3 1.0", 1)
    found = read(text[: text.index("10757.4") + 4])
    assert [t.bytes for t in found.transfers] == [2**20]
    assert "wrong values" in found.notes[0]
    assert "cut or garbled" in found.notes[1]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("\n", "empty"),
        ("hello\n", "no table of size"),
        (HEADER, "ends after its header"),
        (HEADER + "\na: Test NCCL failure 'unhandled system error'", "line 2: a: Test NCCL"),
        (log(sizes=(0,)), "zero bytes"),
        (log(ranks=1, per_node=1), "one rank"),
        (log(named=False).replace(" -1 ", " 0 "), "with a root"),
        (gzip.compress(log().encode())[:-20], "cut off"),
        (log().replace(" time ", " cputime "), "launch times"),
        (log(per_node=4).replace("     0 1.0", " 2e+06 1.0"), "wrong values in every row"),
        ("bash: all_reduce_perf: command not found", "line 1: .*not found"),
        (report("cpu_time"), "launch times"),
        (report(results=()), "no results. NCCL said: 'no route'"),
        (report()[:-30], "cut off"),
    ],
    ids=range(14),
)
def test_a_log_without_usable_rows_says_why(read, text, reason):
    with pytest.raises(InputError, match=f"run.log: .*{reason}"):
        read(text)


def test_limits_hold_for_packed_files_too(read, monkeypatch):
    with pytest.raises(InputError, match="at most 1,000,000 lines"):
        read("#\n" * 1_000_001)
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 2**20)
    for content in (b"x" * 2**21, gzip.compress(b"x" * 2**21)):
        with pytest.raises(InputError, match="at most 1 MiB"):
            read(content)
    with pytest.raises(InputError, match="200 times its packed size"):
        read(gzip.compress(b'{"traceEvents": [' + b" " * 2**21))
    monkeypatch.setattr(files, "MAX_CONTAINERS", 100)
    with pytest.raises(InputError, match="at most 100 objects"):
        read("[" + "{}," * 100)


PUBLISHED = {
    "01": ([("all_gather", 8, 1)], 29),
    "02": ([("all_to_all", 8, 1)], 29),
    "03": ([("all_reduce", 16, 2)], 30),
    "04": ([("all_reduce", 16, None)], 29),
    "05": ([("all_reduce", 16, None)], 6),
    "06": (
        [
            (op, 80, 10)
            for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "sendrecv")
        ],
        50,
    ),
    "07": ([("all_to_all", 2, 2)], 10),
    "08": ([("all_gather", 16, None)], 26),
}


@pytest.mark.skipif(not SHARED.is_dir(), reason="the published logs are not beside the checkout")
@pytest.mark.parametrize("number", PUBLISHED)
def test_published_logs_need_no_options_and_no_telling_name(read, number):
    found = read(next(SHARED.glob(f"{number}-*")).read_bytes())
    assert (groups(found), len(found.transfers)) == PUBLISHED[number]


@pytest.mark.skipif(not SHARED.is_dir(), reason="the published logs are not beside the checkout")
@pytest.mark.parametrize("number", PUBLISHED)
def test_published_logs_may_be_wrapped(read, number):
    text = next(SHARED.glob(f"{number}-*")).read_text()
    for width, trim in itertools.product((72, 80, 100, 120), (str, str.rstrip)):
        assert read(wrapped(text, width, trim)).transfers == read(text).transfers, (width, trim)
