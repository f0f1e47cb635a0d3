"""CSV tables and profiler traces, and what `piper-profile import` makes of them."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from piper.cli.profile import app
from piper.errors import InputError
from piper.ir.kernels.work import Work
from profiles import Cluster, load_profile
from profiles.collectives import lone_group, transfer_cost
from profiles.importers.files import read_findings
from profiles.importers.findings import Hints, TimedKernel, TimedTransfer
from profiles.importers.merge import merge
from profiles.kernels import op_seconds

SHARED = Path(__file__).parents[3] / "shared" / "data"
H100 = load_profile("h100")
COLLECTIVES = "op,ranks,nodes,bytes,seconds\nalltoall,4,1,1024,0.00002\np2p,2,2,1048576,0.5\n"


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    return lambda content, **hints: read_findings(write(content), Hints(**hints))


def matmul_seconds(profile, size, dtype=torch.bfloat16):
    nbytes = 3 * size**2 * dtype.itemsize
    work = Work("aten.mm", "matmul", dtype, 2 * size**3, nbytes, (1, size, size, size))
    return op_seconds(profile, work)[0]


@pytest.mark.parametrize(
    "content",
    [
        COLLECTIVES,
        COLLECTIVES.replace(",", "\t").encode("utf-16"),
        "Our cluster\n\n" + COLLECTIVES.replace(",", ";").replace("0.", "0,") + ";;;;\n",
        COLLECTIVES.upper().replace(",", " , ").replace("\n", "\r\n"),
        COLLECTIVES.replace("1048576", '"1,048,576"').replace("1024", "1024.0"),
        COLLECTIVES + "op,ranks,nodes,bytes,seconds\np2p,2,2,0,0.1\np2p,2,2,8,N/A\nTotal,6,3,9,1\n",
        "Collective,GPUs,nodes,Size (B),Time (µs)\nalltoall,4,1,1024,20\np2p,2,2,1048576,5e5\n",
        "op,ranks,nodes,bytes,ms\nalltoall,4,1,1024,0.02\np2p,2,2,1048576,500\n",
    ],
    ids=range(8),
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    expected = [
        TimedTransfer("all_to_all", 4, 1024, 2e-5, 1),
        TimedTransfer("p2p", 2, 2**20, 0.5, 2),
    ]
    assert read(content).transfers == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5", "-1", "line 3, column seconds: '-1' must be a number"),
        ("0.5", "inf", "line 3, column seconds"),
        ("0.5", "0,5", "line 3: there are 6 cells for 5 columns"),
        ("1024", "1.000", "may have decimals or thousands"),
        ("1024", "1.5", "must be a whole number"),
        ("alltoall", "all_redcue", "Did you mean 'all_reduce'"),
        ("4,1", "4,8", "column nodes"),
        ("seconds", "millis", "the header lacks seconds"),
        (COLLECTIVES.partition("\n")[2], "", "nothing follows the header"),
    ],
)
def test_a_bad_table_names_the_place(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(COLLECTIVES.replace(old, new))


def test_machines_are_never_mixed(read):
    text = "gpu,dtype,m,n,k,seconds\nA100-SXM4,bf16,8,8,8,0.1\nH100-SXM,bf16,8,8,8,0.2\n"
    with pytest.raises(InputError, match="--only gpu=a100-sxm4"):
        read(text)
    assert [p.seconds for p in read(text, only={"gpu": "A100-SXM4"}).kernels] == [0.1]
    assert [p.seconds for p in read(text, device_name="NVIDIA H100 80GB").kernels] == [0.2]


def test_attention_and_expert_rows_become_work(read):
    attention = read(
        "dtype,direction,causal,batch,seq,heads,kv_heads,head_dim,seconds\n"
        "bf16,bwd,1,2,512,8,4,64,0.001\n"
    )
    dims = ((2, 8, 4, 512, 512, 64, 1),)
    assert attention.kernels == [TimedKernel("attention_backward", "bf16", dims, 0.001)]
    experts = read(
        "dtype,tokens,hidden,ffn,topk,experts,tp,ep,routing,seconds\n"
        "bf16,1024,64,256,2,8,2,4,balanced,0.001\nbf16,1024,64,256,2,8,2,4,skewed,0.002\n"
    )
    assert [p.dims for p in experts.kernels] == [((2, 256, 256, 64), (2, 256, 64, 128))]


def test_kernels_move_their_own_curve_and_nothing_else(read):
    rows = [f"bf16,{n},{n},{n},{2 * matmul_seconds(H100, n)}" for n in (4096, 6144, 8192)]
    profile = merge(H100, [read("\n".join(["dtype,m,n,k,seconds", *rows]))]).profile
    assert matmul_seconds(profile, 5120) == pytest.approx(2 * matmul_seconds(H100, 5120), rel=0.02)
    assert profile.curves["matmul"].origin.kind == "imported"
    assert profile.model_copy(update={"curves": H100.curves}) == H100
    assert profile.curves["attention"] == H100.curves["attention"]


def test_fp32_kernels_leave_bf16_alone(read):
    profile = merge(H100, [read("dtype,m,n,k,seconds\nfp32,4096,4096,4096,0.0005\n")]).profile
    assert matmul_seconds(profile, 4096, torch.float32) == pytest.approx(0.0005, rel=1e-3)
    assert matmul_seconds(profile, 4096) == matmul_seconds(H100, 4096)
    with pytest.raises(InputError, match="too small"):
        merge(H100, [read("dtype,m,n,k,seconds\nbf16,8,8,8,0.000003\n")])


def span(name, category, start, length, **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    place = {"pid": 1, "tid": 1, "ts": start, "dur": length}
    return {"ph": "X", "cat": category, "name": name, **place, "args": args}


def launched(kernel, start, length, **args):
    return [
        span("cudaLaunchKernel", "cuda_runtime", start, 1, correlation=start),
        span(kernel, "kernel", 9000 + start, length, correlation=start, **args),
    ]


def gpu_trace():
    shapes = {"Input_Dims": [[8], [64, 32], [32, 8]], "Input_type": ["c10::BFloat16"] * 3}
    gather = {"Collective_name": "_allgather_base", "In_msg_nelems": 100, "Group_size": 2}
    gather |= {"dtype": "Half", "Process_Group_Ranks": "[0, 8]"}
    events = [
        span("aten::addmm", "cpu_op", 0, 50, **shapes),
        *launched("gemm", 10, 300),
        *launched("split_k", 20, 100),
        *launched("relu", 60, 7),
        span("nccl:all_reduce", "user_annotation", 100, 9, Input_Dims=[[50]], Input_type=["float"]),
        *launched("ncclKernel_AllReduce", 105, 40),
        *launched("ncclDevKernel_AllGather", 200, 900, **gather),
        *launched("ncclDevKernel_AllGather", 300, 25, **gather),
        {"ph": "X", "ts": "soon"},
        None,
    ]
    return json.dumps({"distributedInfo": {"world_size": 16}, "traceEvents": events})


def test_a_trace_gives_the_time_of_kernels_not_of_their_launch(read):
    found = read(gzip.compress(gpu_trace().encode()))
    assert found.kernels == [TimedKernel("matmul", "bf16", ((1, 64, 8, 32),), pytest.approx(4e-4))]
    tables = merge(H100, [found]).profile.tables.collectives
    assert [(t.op, t.ranks, t.nodes, t.points) for t in tables] == [
        ("all_gather", 2, 2, ((400, 25e-6),)),
        ("all_reduce", 16, 2, ((200, 40e-6),)),
    ]


def test_a_trace_from_this_torch(read, tmp_path):
    query = torch.randn(1, 2, 16, 8, requires_grad=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        torch.randn(6, 4) @ torch.randn(4, 5)
        attended = torch.nn.functional.scaled_dot_product_attention(*[query] * 3, is_causal=True)
        attended.sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    found = read((tmp_path / "trace.json").read_bytes())
    assert [(p.kind, *p.dims) for p in found.kernels] == [
        ("matmul", (1, 6, 5, 4)),
        ("attention", (1, 2, 2, 16, 16, 8, 1)),
        ("attention_backward", (1, 2, 2, 16, 16, 8, 1)),
    ]
    with pytest.raises(InputError, match="ran on a CPU"):
        merge(H100, [found])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (gpu_trace()[:-9], "cut off"),
        ('{"a": 1}', "no traceEvents"),
        (json.dumps([span("aten::mm", "cpu_op", 0, 5)]), "without shapes.*record_shapes=True"),
        ("[" * 40 + "]" * 40, "nested more than 32"),
        ("[" * 10**6, "nested more than 32"),
    ],
    ids=range(5),
)
def test_a_useless_trace_says_why(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_the_command_overlays_just_what_was_measured(write, tmp_path, capfd):
    out = tmp_path / "new" / "ours.json"
    arguments = ["import", str(write(COLLECTIVES)), "--base", "h100", "--out", str(out), "--json"]
    app(arguments, standalone_mode=False)
    [first, _] = json.loads(capfd.readouterr().out)["collectives"]
    assert first == {"op": "all_to_all", "ranks": 4, "nodes": 1, "bytes": 1024, "seconds": 2e-5}
    profile = load_profile(out)
    cluster = Cluster(profile)
    cost = transfer_cost(cluster, "p2p", 2**20, lone_group(cluster, "p2p", 2, 2))
    assert cost.total_seconds == pytest.approx(0.5)
    origins = {(t.origin.kind, t.origin.source) for t in profile.tables.collectives}
    assert origins == {("imported", "data.csv")}
    assert profile.model_copy(update={"name": "h100", "tables": H100.tables}) == H100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing.log"], "missing.log: cannot read"),
        (["--base", "h10"], "Did you mean 'h100'"),
        (["--ranks", "1"], "--ranks must be"),
        (["--op", "gather"], "unknown operation"),
        (["--only", "system"], "COLUMN=VALUE"),
        (["--out", "data.csv"], "would overwrite"),
    ],
)
def test_bad_input_exits_with_2(write, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["import", str(write(COLLECTIVES)), *options])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.skipif(not SHARED.is_dir(), reason="the published data is not beside the checkout")
def test_published_traces_and_tables():
    ddp = read_findings(SHARED / "traces" / "a100-2rank-ddp-collective-args.json.gz", Hints())
    assert [(t.op, t.ranks) for t in ddp.transfers] == [("all_reduce", 2)] * 15
    qwen = read_findings(SHARED / "traces" / "h100-qwen-forward-shapes.json.gz", Hints())
    assert sum(kernel.kind == "attention" for kernel in qwen.kernels) == 24
    table = read_findings(SHARED / "hardware" / "attention.csv", Hints(device_name="H100-SXM"))
    assert len(table.kernels) == 2316
