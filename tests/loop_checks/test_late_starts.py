"""Weights whose training starts only after the followed steps, and those that never train."""

import pytest

LATE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x, is_late):
        return self.head(self.body(x) if {uses_body} else x)
net, step = Net().cuda(), 0
optimizer = torch.optim.SGD({held}.parameters())
other = {other}
for epoch in range(100):
    {before}
    for _ in range(8):
        net(torch.randn(2, 4).cuda(), {is_late}).sum().backward()
        {between}
        optimizer.step()
        {after}
        step += 1
"""
PLAIN = {"uses_body": "True", "held": "net.head", "other": None, "is_late": False}
ADD = "optimizer.add_param_group(dict(params=net.body.parameters()))"
RESTING = {"other": "torch.optim.SGD(net.body.parameters())"}
SWITCHED = {"uses_body": "is_late", "held": "net"}
#: Each late start, and a twin whose weight never trains.
STARTS = {
    "a new group": ({"before": f"if epoch == 50: {ADD}"}, {"before": "if epoch == 50: print(net)"}),
    "a second optimizer": (
        RESTING | {"after": "if 400 < step < 500: other.step()"},
        RESTING | {"after": "if step > 400: net.zero_grad()"},
    ),
    "at a milestone": (
        {"before": "if epoch in (50, 70): optimizer = torch.optim.SGD(net.parameters())"},
        {"before": "if epoch % 50 == 49: torch.save(net.body.state_dict(), 'body.pt')"},
    ),
    "held back": (
        {"held": "net", "uses_body": "True", "between": "if epoch < 90: net.body.zero_grad()"},
        {"held": "net", "uses_body": "True", "between": "if epoch >= 0: net.body.zero_grad()"},
    ),
    "only evaluated": (
        SWITCHED | {"after": "if step == 500: net(torch.ones(4).cuda(), True).sum().backward()"},
        SWITCHED
        | {
            "after": "if step == 500:\n            with torch.no_grad(): net(torch.ones(4).cuda(), True)"
        },
    ),
    "behind a flag": (
        SWITCHED | {"is_late": "world > 0 and epoch == 50"},
        SWITCHED | {"is_late": "world < 0 and epoch == 50"},
    ),
    "a flag that is set": (
        SWITCHED
        | {
            "is_late": "net.is_late",
            "other": "net.is_late = False",
            "before": "if epoch == 50: net.is_late = True",
        },
        SWITCHED | {"is_late": "net.is_late", "other": "net.is_late = False"},
    ),
    "a key that is set": (
        SWITCHED
        | {
            "is_late": "other['late']",
            "other": "{'late': False}",
            "before": "if epoch == 50: other['late'] = True",
        },
        SWITCHED | {"is_late": "other.get('late')", "other": "{}"},
    ),
    "detached at first": (
        {"held": "net", "uses_body": "True", "between": "if step < 500: net.body.zero_grad()"},
        SWITCHED | {"between": "if step < 500: print(net.head.bias.detach())"},
    ),
    "a switch": (SWITCHED | {"is_late": "epoch == 50"}, SWITCHED | {"is_late": "epoch < 0"}),
}


@pytest.mark.parametrize("name", STARTS)
def test_a_weight_whose_training_starts_later(traced, name):
    for parts, codes in zip(STARTS[name], ([], ["untrained"]), strict=True):
        text = LATE.format(**PLAIN | {"before": "", "between": "", "after": ""} | parts)
        assert [e.code for e in traced(text, "--nproc-per-node 1", until=120).findings] == codes


STAGED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.is_late = nn.Linear(4, 4), False
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    def forward(self, x, is_late=False, head=0, frozen=False):
        x = self.body(x).detach() if frozen else self.body(x)
        return self.heads[head](x) + (self.heads[1](x) if is_late or self.is_late else 0)
def by_the_global(x):
    return net(x, stage["late"])
net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters())
STAGES = [dict(late=False, head=0), dict(late=False, head=0), dict(late={is_late}, head={is_late:d})]
for {loop}:
    {before}
    for _ in range(5000):
        {forward}.sum().backward()
        optimizer.step()
"""
X = "torch.randn(2, 4).cuda()"
IN_STAGES = {
    "settings": ("stage in STAGES", "", f"net({X}, stage['late'])"),
    "a global": ("n, stage in enumerate(STAGES)", "", f"by_the_global({X})"),
    "by number": ("n in range(3)", "late = STAGES[n].get('late')", f"net({X}, late)"),
    "a head": ("_, stage in dict(enumerate(STAGES)).items()", "", f"net({X}, head=stage['head'])"),
    "an attribute": (
        "n, stage in zip([1, 2, 3], STAGES)",
        "net.is_late = stage['late']",
        f"net({X})",
    ),
    "frozen at first": ("stage in STAGES", "", f"net({X}, True, frozen=not stage['late'])"),
}


@pytest.mark.parametrize("name", IN_STAGES)
def test_a_weight_whose_training_starts_in_a_later_stage(traced, name):
    parts = dict(zip(("loop", "before", "forward"), IN_STAGES[name], strict=True))
    for is_late, codes in ((True, []), (False, ["untrained"])):
        trace = traced(STAGED.format(is_late=is_late, **parts), "--nproc-per-node 1", until=12)
        assert [each.code for each in trace.findings] == codes


GROWING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.depth = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), 1
    def forward(self, x):
        for block in self.blocks[: self.depth]:
            x = block(x)
        return x
net, heads = Net().cuda(), [nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda()]
first, second = heads
for seed, share in enumerate([first, {later}]):
    optimizer = torch.optim.SGD([*net.parameters(), *{held}])
    for step in range(1, 5000):
        if step % 2000 == 0: {change}
        first({second}(net(torch.randn(2, 4).cuda()))).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("parts", "idle"),
    [
        ({}, None),
        ({"change": "print(net.depth)"}, "blocks.1.weight"),
        ({"held": "nn.ModuleList(heads).parameters()"}, "second.weight"),
        ({"second": "second", "held": "share.parameters()", "later": "second"}, None),
        ({"second": "second", "held": "share.parameters()"}, "weight"),
    ],
)
def test_a_network_that_grows_and_an_optimizer_for_each_stage(traced, parts, idle):
    usual = {
        "later": "first",
        "held": "first.parameters()",
        "change": "net.depth += 1",
        "second": "",
    }
    findings = traced(GROWING.format(**usual | parts), "--nproc-per-node 1", until=12).findings
    assert [each.code for each in findings] == ["untrained"] * bool(idle)
    assert all(each.message.split()[0].endswith(idle) for each in findings)


LOOSE = """
net, scale = nn.Linear(4, 4).cuda(), torch.zeros(4).cuda().requires_grad_()
heads = {{name: nn.Linear(4, 4).cuda() for name in "ab"}}
heads["a"].requires_grad_(False)
optimizer = torch.optim.SGD([*net.parameters(), *{held}])
for step in range(10**4):
    name, y = "b" if step == 5000 else "a", net(torch.randn(2, 4).cuda())
    {line}
    y.sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("held", "line", "twin"),
    [
        ("[scale]", "if step == 5000: y = y * scale.exp()", "if step == 5000: print(scale)"),
        ("heads['b'].parameters()", "y = heads[name](y)", "y = heads['a'](y)"),
    ],
)
def test_a_weight_outside_the_model_that_is_used_later(traced, held, line, twin):
    for each, codes in ((line, []), (twin, ["untrained"])):
        text = LOOSE.format(held=held, line=each)
        assert [e.code for e in traced(text, "--nproc-per-node 1", until=12).findings] == codes


STRAY = """
net, heat = nn.Linear(4, 4).cuda(), nn.Parameter(torch.ones([]).cuda())
optimizer, other = torch.optim.SGD(net.parameters()), {other}
for step in range(40):
    {before}
    (net(torch.randn(2, 4).cuda()) * heat).sum().backward()
    optimizer.step()
    {after}
"""
STRAYS = {
    "forgotten": {},
    "with its own optimizer": {"other": "torch.optim.SGD([heat])", "after": "other.step()"},
    "updated by hand": {"after": "step % 20 == 19 and heat.data.sub_(heat.grad)"},
    "new in each step": {"before": "heat = nn.Parameter(torch.ones([]).cuda())"},
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_parameter_in_no_module(traced, name):
    text = STRAY.format(**{"other": None, "before": "", "after": ""} | STRAYS[name])
    said = [each.message.split("\n")[0] for each in traced(text, "--nproc-per-node 1").findings]
    assert said == ["heat does not change in 40 steps"] * (name == "forgotten")


@pytest.mark.parametrize("name", ["a new group", "held back"])
def test_a_late_start_in_an_installed_package(traced, installed, name):
    for parts, codes in zip(STARTS[name], ([], ["untrained"]), strict=True):
        text = LATE.format(**PLAIN | {"before": "", "between": "", "after": ""} | parts)
        trace = traced(installed(text), "--nproc-per-node 1", until=120)
        assert [each.code for each in trace.findings] == codes


@pytest.mark.parametrize(
    ("passed_on", "found"), [("fast.weight.grad", []), ("None", ["untrained"])]
)
def test_a_copy_that_lives_for_one_step_needs_no_update(traced, passed_on, found):
    trace = traced(
        f"""
        import copy
        model = nn.Linear(4, 4, bias=False).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(20):
            fast = copy.deepcopy(model)
            fast(torch.randn(2, 4).cuda()).sum().backward()
            model.weight.grad = {passed_on}
            optimizer.step(), optimizer.zero_grad()
        """,
        "--nproc-per-node 1",
    )
    assert [each.code for each in trace.findings] == found, str(trace)
