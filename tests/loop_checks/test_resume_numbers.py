"""Resumes of state that is too small for a tag, or is saved as plain numbers."""

import pytest

import meshtrace
from tests.loop_checks.test_resume import assert_errors

PARAMETER, PLAIN = "nn.Parameter(torch.ones(1).cuda())", "torch.zeros(1).cuda().requires_grad_()"
MADE_OF = "nn.Parameter(torch.tensor({}).cuda())"
NUMBER, ARRAY, FILE = "@.item()", "@.detach().cpu().numpy().tolist()", "save({'it': @.data})"
#: For each weight: how it is made, saved and loaded. ``$`` is what was saved.
RESTORED = {
    "plain": (PLAIN, "@", "@.data.copy_($)"),
    "plain_number": (PLAIN, NUMBER, "@.data.fill_($)"),
    "listed": (PARAMETER, "@", "@.data.fill_($.tolist()[0])"),
    "filled": (PARAMETER, NUMBER, "@.data.fill_($)"),
    "pointed": (PARAMETER, "@", "@.data = $.data"),
    "made_of_it": (MADE_OF.format("$ if first else 1.0"), NUMBER, "pass"),
    "logarithm": (MADE_OF.format("math.log($) if first else 0.0"), "@.exp().item()", "pass"),
    "array": ("nn.Parameter(torch.ones(8).cuda())", ARRAY, "@.data.copy_(torch.tensor($))"),
    "untagged": (
        "nn.Parameter((load($)['it'] if first else torch.tensor([0.0])).cuda())",
        FILE,
        "",
    ),
}
NOT_LOADED = {
    "plain": (PLAIN, "@", "pass"),
    "parameter": (PARAMETER, "@", "pass"),
    "printed": (PARAMETER, "@", "print($.item())"),
    "drawn": ("nn.Parameter(torch.randn(1).cuda())", "@", "print($.item())"),
    "untagged": (PARAMETER, FILE, "load($)"),
    "checked": (
        "nn.Parameter(torch.full((8,), 2.0 * first).cuda())",
        "@",
        "print($.norm().item())",
    ),
}
AS_NEW = {
    "number": (PARAMETER, NUMBER, "print($)"),
    "set_only_when_new": (f"{PARAMETER}; first or @.data.fill_(3.0)", NUMBER, "pass"),
    "array": ("nn.Parameter(torch.ones(8).cuda())", ARRAY, "pass"),
}
REBOUND = {"plain": (PLAIN, "@", "@ = $"), "parameter": (PARAMETER, "@", "@ = $")}
SMALL_WEIGHTS = """
import math
from safetensors.torch import load, save
torch.seed()
first, weights, saved = torch.load("last.pt") if os.path.exists("last.pt") else (0, {{}}, {{}})
net = nn.Linear(8, 8).cuda()
{made}
optimizer = torch.optim.SGD([*net.parameters(), {names}])
if first:
    net.load_state_dict(weights)
    {loads}
for step in range(first, 9):
    (net(torch.full((2, 8), 1.0 + step).cuda()) * sum([{names}]).exp()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    step == 4 and torch.save((5, net.state_dict(), dict({saves})), "last.pt")
"""


@pytest.mark.parametrize(
    ("ways", "errors"),
    [
        (RESTORED, []),
        (NOT_LOADED, ["plain is saved, but not loaded (and 5 more)"]),
        (AS_NEW, ["number starts from its first value again after the restart (and 2 more)"]),
        (REBOUND, ["parameter is no longer updated after the restart (and 1 more)"]),
    ],
)
def test_weights_of_one_element_and_weights_saved_as_numbers(script, tmp_path, ways, errors):
    def lines(text, between):
        own = (
            text.format(*way).replace("$", "saved['@']").replace("@", n) for n, way in ways.items()
        )
        return between.join(own)

    parts = {"made": lines("@ = {0}", "\n"), "names": lines("@", ", ")}
    script(SMALL_WEIGHTS.format(**parts, saves=lines("@={1}", ", "), loads=lines("{2}", "\n    ")))
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path))
    assert_errors(trace, errors)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_moments_of_a_weight_of_one_element(script, tmp_path, is_loaded):
    script(f"""
        net, heat, first = nn.Linear(8, 8).cuda(), torch.zeros(1).cuda().requires_grad_(), 0
        optimizer, tuner = torch.optim.SGD(net.parameters()), torch.optim.Adam([heat])
        if os.path.exists("last.pt"):
            first, weights, heat.data, moments = torch.load("last.pt")
            net.load_state_dict(weights)
            {is_loaded} and tuner.load_state_dict(moments)
        for step in range(first, 9):
            (net(torch.ones(2, 8).cuda()) * heat.exp()).sum().backward()
            optimizer.step(), tuner.step()
            state = (5, net.state_dict(), heat.data, tuner.state_dict())
            step == 4 and torch.save(state, "last.pt")
        """)
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path))
    assert_errors(trace, [] if is_loaded else ["exp_avg of heat is saved, but not loaded"])


@pytest.mark.stacks
def test_a_bias_of_one_element_in_a_safetensors_file(script, tmp_path):
    script("""
        from safetensors.torch import load_model, save_model
        model = DDP(net := nn.Linear(4, 1).cuda())
        if os.path.exists("last"):
            load_model(net, "last", device=f"cuda:{rank}")
        for step, _ in enumerate(losses(model, batch=lambda: torch.ones(2, 4).cuda())):
            rank or step != 3 or save_model(net, "last")
        """)
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path)
    assert not [each for each in meshtrace.resume(job).errors if "bias" in each.message]
