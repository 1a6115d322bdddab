"""Marks state in the graph of values, and finds the marks and tags that a tensor stems from."""

from collections.abc import Iterable

import torch

from meshtrace._torch.dispatch import local_part
from meshtrace._torch.storages import tag_at
from meshtrace.capture.provenance.contents import Pieces, Place
from meshtrace.capture.provenance.observer import Flows
from meshtrace.ir.lineage import PART, Form
from meshtrace.loop_checks.resume.facts import Label, Stems

_MOVING = (Form.MAPPED, Form.JOINED, Form.DELIVERED)


class Stamps:
    def __init__(self, flows: Flows) -> None:
        self._contents, self._deliveries = flows.contents, flows.deliveries
        self._stamps: dict[int, tuple[Label, int]] = {}
        self._tags: dict[int, int] = {}
        #: Each state's newest stamp, and the states that something has written since one.
        self.newest: dict[Label, int] = {}
        self._written: set[Label] = set()
        #: How many elements each state has, and each loaded tensor, by its tag.
        self.sizes: dict[Label | int, int] = {}
        self._copies: set[Label] = set()
        #: What was computed before this node belongs to a step, and is no copy of any state.
        self._since = 0

    def stamp(self, states: dict[Label, torch.Tensor], step: int) -> None:
        """Give each state a node of its own, so that a copy tells which it is of, and when."""
        contents, place = self._contents, Place()
        self._copies.update(each for each in states if self._is_a_copy(each, states[each]))
        states = {label: each for label, each in states.items() if label not in self._copies}
        self._since = len(contents.nodes)
        for label, tensor in states.items():
            old = contents.value(tensor)
            if label.key or (label in self.newest and self._is_written(label, old)):
                self._written.add(label)
            node = self.newest[label] = contents.add(Form.MAPPED, operands=(old,), place=place)
            self._stamps[node], self.sizes[label] = (label, step), tensor.numel()
            contents.write(tensor, Pieces((1,), (node,)), fills_gaps=True)

    def _is_a_copy(self, label: Label, tensor: torch.Tensor) -> bool:
        """A shadow whose new value does not come from its old one is no state, but scratch."""
        if label.kind != "shadow" or label not in self.newest or label in self._copies:
            return False
        return all(each != label for each, _ in self.of(tensor).states)

    @property
    def changing(self) -> list[Label]:
        return [each for each in self.newest if each in self._written and each not in self._copies]

    def _is_written(self, label: Label, number: int) -> bool:
        """DDP's broadcast of a buffer changes it only if the root has written it."""
        while number != self.newest[label]:
            node = self._contents.nodes[number]
            call = node.delivery
            is_synced = label.kind == "buffer" and call is not None and call.kind == "broadcast"
            if not (is_synced or node.op == PART):
                return True
            if not node.operands:
                break
            number = node.operands[0]
        return False

    def put_tag(self, tensor: torch.Tensor, tag: int) -> None:
        self._tags[node := self._contents.add(Form.LOADED, numbers=tag)] = tag
        self.sizes[tag] = tensor.numel()
        self._contents.write(tensor, Pieces((1,), (node,)), fills_gaps=True)

    def find_tag(self, tensor: torch.Tensor) -> int | None:
        """Look for a tag in a tensor's own bytes, where a safetensors file has it."""
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
            return None
        tag = tag_at(tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize)
        if tag is not None and tag not in self.of(tensor).tags:
            self.put_tag(tensor, tag)
        return tag

    def of(self, tensor: torch.Tensor) -> Stems:
        return self.behind(self._contents.pieces(local_part(tensor)).nodes)

    def behind(self, numbers: Iterable[int]) -> Stems:
        stems, seen, waiting = Stems(), set[int](), list(numbers)
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            node = self._contents.nodes[number]
            if number in self._stamps:
                stems.states.add(self._stamps[number])
            elif number in self._tags:
                stems.tags.add(self._tags[number])
            elif node.form is Form.UNKNOWN:
                stems.is_unknown |= number in self._deliveries.exchanged
            elif node.form in _MOVING or number >= self._since:
                waiting += node.operands
                if (call := node.delivery) and not node.operands:
                    stems.calls.add(call.call)
                elif call and call.kind != "broadcast":
                    stems.gathered.update(call.members)
        return stems

    def sent(self) -> dict[int, Stems]:
        """Return what this rank has put into each call so far."""
        given: dict[int, list[int]] = {}
        for node in list(self._contents.nodes.values()):
            if node.delivery and node.operands:
                given.setdefault(node.delivery.call, []).extend(node.operands)
        return {call: self.behind(nodes) for call, nodes in given.items()}
