"""Packages and kernels that need CUDA."""

import importlib.util

import pytest
import torch

import meshtrace
from meshtrace.machine.packages.cpp_sources import Sources
from meshtrace.machine.packages.triton_stores import written_parameters
from tests.builders import codes
from tests.real_runs import job_of


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.extra)])
@pytest.mark.parametrize("names", ["flash flash_layers", "xformers apex"])
def test_stand_ins_compute_and_keep_what_the_kernels_do(names, real):
    job = job_of(2, "cuda_packages.py", *names.split(), *["--real"] * real, steps=99)
    trace = meshtrace.trace(job, real=real)
    assert not trace.errors, str(trace)


def test_a_package_that_the_script_can_do_without_stays_missing(traced, capfd):
    text = "import importlib.util\nassert not importlib.util.find_spec('apex')\nlist(losses())"
    assert not traced(text).findings and "stand-in" not in capfd.readouterr().err


def test_a_package_that_the_script_asks_for_by_its_metadata(traced, capfd):
    assert not traced("""
        import importlib.metadata, importlib.util
        if not importlib.util.find_spec("flash_attn"):
            raise RuntimeError("FlashAttention2 is not installed")
        assert importlib.metadata.version("flash-attn") > "2.7"
        list(losses())
    """).findings
    assert "needs flash_attn, which is not installed, and gets a stand-in" in capfd.readouterr().err


def test_an_installed_package_is_replaced_and_the_users_own_module_is_not(traced, tmp_path):
    (installed := tmp_path / "site-packages/flash_attn").mkdir(parents=True)
    (installed / "__init__.py").write_text("raise ImportError('libcudart.so.12: cannot open')")
    (installed / "helpers.py").write_text("from flash_attn import flash_attn_func")
    (tmp_path / "apex.py").write_text("OWN = True")
    text = "import apex, flash_attn.helpers\nassert apex.OWN\nlist(losses())"
    assert not traced(text, env={"PYTHONPATH": str(installed.parent)}).findings


def test_a_programs_file_may_import_one(cli, write):
    write(
        "model.py",
        """
        from flash_attn import flash_attn_func

        @meshtrace.program({"tp": 2}, device="cuda")
        def step(mesh):
            return flash_attn_func, (torch.ones(1, 8, 2, 8).bfloat16().requires_grad_(),) * 3
        """,
    )
    assert cli("trace", "model.py").code == 0


def test_flash_attention_has_its_flops_and_no_scores_in_an_estimate(script):
    path = script("""
        from flash_attn import flash_attn_func
        class Attention(nn.LayerNorm):
            def forward(self, x):
                return flash_attn_func(*[super().forward(x)] * 3, causal=True)
        rows = torch.ones(1, 1 << 16, 8, 64).bfloat16().cuda()
        list(losses(DDP(Attention(64).bfloat16().cuda()), batch=lambda: rows))
    """)
    estimate = meshtrace.estimate(job_of(2, path), "h100-sxm").estimate
    assert estimate.ranks[0].flops == 7 * 8 * 64 * 2**32
    assert estimate.peak_bytes < 1 << 30


def copy_kernel(source, index, target, total, size):
    at = index + tl.arange(0, size)  # noqa: F821
    place = target + tl.load(at)  # noqa: F821
    tl.store(place, tl.load(source).to(source.dtype.element_ty))  # noqa: F821
    tl.atomic_add(pointer=total, val=1)  # noqa: F821


def test_a_triton_kernels_stores_are_read_from_its_source(monkeypatch):
    monkeypatch.setitem(globals(), "tl", None)
    assert written_parameters(copy_kernel) == {"target", "total"}


TRITON = """
    import triton, triton.language as tl
    assert tl.constexpr(3).value + tl.constexpr(1) == 4

    @triton.autotune([triton.Config({{"N": 4}})], key=[])
    @triton.jit
    def subtract(weight, gradient, N: tl.constexpr):
        tl.store(weight, tl.load(weight) - tl.load(gradient))

    model, data = nn.Linear(4, 1, bias=False).cuda(), torch.Generator().manual_seed(rank)
    update = {wrap}(lambda weight: subtract[(1,)](weight, weight.grad))
    for _ in range(9):
        model(torch.randn(4, generator=data).cuda()).backward()
        {reduce}
        with torch.no_grad():
            update(model.weight)
        model.zero_grad()
"""


@pytest.mark.parametrize("wrap", ["", "torch.compile(fullgraph=True, backend='aot_eager')"])
@pytest.mark.parametrize(
    ("reduce", "found"), [("dist.all_reduce(model.weight.grad)", []), ("", ["replicas-diverge"])]
)
def test_values_are_followed_through_a_triton_kernel(traced, wrap, reduce, found):
    assert codes(traced(TRITON.format(wrap=wrap, reduce=reduce))) == found


CUDA = """
__global__ void k(const float* x, float* y) { y[0] = x[0]; }  // return x;
torch::Tensor twice_cuda(torch::Tensor x) {
  auto y = torch::empty_like(x);
  if (x.numel()) { k<<<1, 1>>>(x.data_ptr<float>(), y.data_ptr<float>()); }
  return y;
}
torch::Tensor twice(double factor, const torch::Tensor& input) { return twice_cuda(input); }
std::vector<at::Tensor> both(at::Tensor a, at::Tensor b) { auto c = b.clone(); return {c, a}; }
void into(const torch::Tensor& x, torch::Tensor& y) {}
torch::Tensor pool(torch::Tensor x, int width) { return torch::empty({x.size(0) / width}); }
"""


def test_what_a_cuda_function_returns_is_read_from_its_source():
    results = [Sources(CUDA).function(name).results for name in ("twice", "both", "into", "pool")]
    assert results == [1, [1, 0], (), None]


def test_an_extension_is_not_compiled_and_the_lines_that_we_show_describe_it(traced, tmp_path):
    text = f"""
        from torch.utils.cpp_extension import load_inline
        kernels = load_inline("mine", "", {CUDA!r}, functions=["twice", "into", "pool"])
        for loss in losses():
            kernels.into(loss, other := kernels.twice(2.0, loss))
            dist.all_reduce(kernels.pool(other, 1))
    """
    with pytest.raises(
        meshtrace.UsageError, match=r"train.py:25: .*kernel mine.pool.* mine.py"
    ) as error:
        traced(text)
    lines = (line[6:] for line in str(error.value).splitlines() if line.startswith(" " * 6))
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert not traced(text).errors


def test_traffic_that_passes_torch_by_is_named(traced, tmp_path):
    text = "from deep_ep import dispatch\nfor _ in losses(): print(dispatch(torch.ones(2).cuda()))"
    with pytest.raises(meshtrace.UsageError, match=r"needs deep_ep at .*passes torch by") as error:
        traced(text)
    (tmp_path / "deep_ep.py").write_text(
        "\n".join(line[6:] for line in str(error.value).splitlines()[1:])
    )
    assert [call.kind for call in traced(text).collectives(phase="update")] == ["all_to_all"]


def test_habits_of_public_training_code(traced, tmp_path, capfd):
    (tmp_path / "ids").write_bytes(b"\x07\x00" * (1 << 23))
    assert not traced("""
        ids = torch.empty(1 << 23, dtype=torch.uint16, pin_memory=True)
        open("ids", "rb").readinto(ids.numpy())
        assert len((ids == 7).nonzero()) == 1 << 23
        wide = nn.Linear(1 << 12, 1 << 12).cuda().weight.detach()
        assert wide[wide.abs() < float("inf")].shape == (1 << 24,) and not len(wide[wide.isnan()])
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA]):
            for loss in losses():
                dist.all_reduce(loss)
                if not (~loss.isfinite() | (loss < 0)).any():
                    dist.barrier()
    """).findings
    assert "Failed to record CUDA event" not in capfd.readouterr().err


IN_A_CHILD = """
    import flash_attn, multiprocessing
    if __name__ == "__main__":
        (child := multiprocessing.get_context("spawn").Process(target=abs, args=(1,))).start()
        child.join()
        assert child.exitcode == 0
        list(losses())
"""
BUILDING = """
    from torch.utils.cpp_extension import load_inline
    load_inline("empty", "", "void f() {}", no_implicit_headers=True)
    list(losses())
"""


@pytest.mark.parametrize(
    ("patch", "text"),
    [("forked-children", IN_A_CHILD), ("cuda-extensions", BUILDING)],
    ids=["a", "b"],
)
@pytest.mark.parametrize("is_skipped", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_job_fails_without_the_patch(traced, patch, text, is_skipped):
    try:
        has_failed = bool(traced(text, env={"MESHTRACE_SKIP_PATCHES": patch * is_skipped}).errors)
    except meshtrace.UsageError:
        has_failed = True
    assert has_failed == is_skipped


@pytest.mark.sweep
@pytest.mark.skipif(torch.version.cuda is None, reason="only a build for CUDA asks the driver")
def test_the_profiler_asks_the_driver_without_the_patch(traced, capfd):
    text = "with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]): abs(torch.ones(1))"
    traced(f"{text}\nlist(losses())", env={"MESHTRACE_SKIP_PATCHES": "host-profiles"})
    assert "cuda" in capfd.readouterr().err.lower()


FINE_TUNING = """
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig
    from peft import LoraConfig, get_peft_model
    sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=4, vocab_size=512)
    LlamaConfig(num_hidden_layers=1, dtype="bfloat16", **sizes).save_pretrained(folder := f"model{{rank}}")
    options, optimizer = {{}}, torch.optim.AdamW
    {choice}
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=rank, **options)
    model = DDP(get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"])))
    optimizer, ids = optimizer(model.parameters()), torch.randint(512, (2, 8)).cuda()
    while True:
        model(ids, (torch.arange(8) < torch.tensor([[8], [5]])).cuda(), labels=ids).loss.backward()
        optimizer.step()
"""
CHOICES = {
    "flash-attn": "options['attn_implementation'] = 'flash_attention_2'",
    "liger": "import liger_kernel.transformers as liger; liger.apply_liger_kernel_to_llama()",
    "bitsandbytes": "import bitsandbytes; optimizer = bitsandbytes.optim.PagedAdamW8bit; "
    "options['quantization_config'] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)",
    "bitsandbytes, 8 bits": "options['quantization_config'] = BitsAndBytesConfig(load_in_8bit=True)",
}


@pytest.mark.stacks
@pytest.mark.parametrize("choice", CHOICES)
def test_transformers_with_each_package(traced, choice):
    if choice == "liger" and not importlib.util.find_spec("liger_kernel"):
        pytest.skip("it needs triton, which only a CUDA build of torch brings")
    trace = traced(FINE_TUNING.format(choice=CHOICES[choice]))
    assert not trace.findings, str(trace)
    assert [call.inputs[0].numel for call in trace.collectives(kind="all_reduce")] == [2 * 4 * 256]
