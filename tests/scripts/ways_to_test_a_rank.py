"""Each way sets one rank of 128 apart, the one that its name ends in. The argument picks ways."""

import argparse
import dataclasses
import functools
import os
import sys
import threading
import types
from os import environ

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import get_rank as whoami
from torch.distributed.device_mesh import init_device_mesh

number = 0
dist.init_process_group("gloo")
number = dist.get_rank()
world = dist.get_world_size()
mesh = init_device_mesh("cpu", (16, 8), mesh_dim_names=("dp", "tp"))


def odd():
    print("this rank is another kind")


def python_in_a_range_20():
    if number in range(20, 21):
        odd()


def python_a_list_21():
    flags = [False] * world
    flags[21] = True
    if flags[number]:
        odd()


def python_a_dictionary_22():
    if {22: "logger"}.get(whoami(), "worker") != "worker":
        odd()


def python_text_23():
    if f"r{environ['RANK']}" == "r23":
        odd()


def python_a_copy_of_the_environment_24():
    variables = dict(os.environ)
    if int(variables["RANK"]) == 24:
        odd()


def python_an_argument_25():
    def on(first, who, wanted=25):
        if who == wanted:
            odd()

    on(0, number)


def python_a_wrapper_26():
    def wrapped(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    wrapped(lambda a, b=0: a + b == 52 and odd())(number, b=number)


def python_a_property_27():
    class State:
        def __init__(self, place):
            self._place = place

        @property
        def host(self):
            return divmod(self._place, 8)

    node, slot = State(number).host
    if node == 3:  # noqa: SIM102
        if slot == 3:
            odd()


def python_a_dataclass_28():
    Config = dataclasses.make_dataclass("Config", ["size", "me"])
    config = types.SimpleNamespace(inner=Config(world, number))
    if config.inner.me == config.inner.size - 100:
        odd()


def python_a_cache_29():
    me = functools.cache(lambda: int(os.getenv("RANK", "0")))
    me()
    if not me() - 29:
        odd()


def python_an_early_return_30():
    if number % 10:
        return
    if number // 8 == 3:
        odd()


def python_flags_31():
    low = high = False
    if number % 8 == 7:
        high = True
    if 24 <= number < 32:
        low = True
    if low and high:
        odd()


def python_a_comprehension_33():
    if any(number == each for each in (33, 999)):
        odd()


def python_a_match_34():
    match number:
        case 34:
            odd()


def python_a_table_of_functions_35():
    actions = [int] * world
    actions[35] = odd
    actions[number]()


def python_a_count_of_turns_36():
    turns = np.zeros(world, int)
    turns[36] = 1
    for _ in range(turns[number]):
        odd()


def python_a_generator_37():
    def batches(start):
        shifted = start + 1
        yield
        if shifted == 38:
            odd()
        yield

    list(batches(number))


def python_a_thread_38():
    thread = threading.Thread(target=lambda: number == 38 and odd())
    thread.start()
    thread.join()


def python_a_closure_39():
    seed = 100
    seed += number

    def inner():
        return odd() if seed == 139 else None

    inner()


def python_an_option_32():
    parser = argparse.ArgumentParser()
    parser.add_argument("--my-number", type=int, default=os.getenv("RANK"))
    options = parser.parse_args([])
    if options.my_number == 32:
        odd()


def python_numpy_40():
    row, column = np.unravel_index(number, (16, 8))
    if (row, column) == (5, 0):
        odd()


def torch_a_table_of_tensors_48():
    shards = [torch.ones(2 + (n == 48)) for n in range(world)]
    print(shards[number])


def torch_a_group_41():
    tp, dp = mesh.get_group("tp"), mesh["dp"].get_group()
    if dist.get_rank(tp) == 1 and dp.rank() == 5:
        odd()


def torch_a_mesh_42():
    if mesh.get_local_rank("dp") == 5 and mesh["tp"].get_local_rank() == 2:
        odd()


def torch_a_coordinate_43():
    if tuple(mesh.get_coordinate()) == (5, 3):
        odd()


def torch_members_44():
    members = dist.get_process_group_ranks(mesh.get_group("tp"))
    if members[0] == 40 and dist.get_global_rank(mesh.get_group("dp"), 0) == 4:
        odd()


def torch_groups_by_hand_45():
    for index in range(16):
        ranks = list(range(8 * index, 8 * index + 8))
        group = dist.new_group(ranks)
        if number in ranks:
            own, host = group, index
    if host == 5 and dist.get_rank(group=own) == 5:
        odd()


def torch_a_size_46():
    torch.ones({46: 3}.get(number, 2))


def torch_compiled_47():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.place = number

        def is_odd(self, offset):
            return self.place - offset

        def forward(self, x):
            return x + 1 if self.is_odd(47) else x * 2

    torch.compile(Layer(), backend="eager")(torch.ones(2))


def torch_asked_in_compiled_code_49():
    def step(x):
        return x + 1 if dist.get_rank() == 49 else x * 2

    torch.compile(step, backend="eager")(torch.ones(2))


def torch_a_sampler_50():
    if torch.utils.data.DistributedSampler(range(1000)).rank == 50:
        odd()


def torch_an_installed_package_51():
    import trainer_package

    trainer_package.run(odd)


for name, way in list(globals().items()):
    if name.startswith(sys.argv[1]):
        way()
weight = torch.ones(2, requires_grad=True)
weight.sum().backward()
torch.optim.SGD([weight]).step()
