"""Loads, imports, requests, clears and unloads in any order, against a model of what should be alive."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import clinfer
from clinfer.descriptions import Import
from tests.runtime.models import scale
from tests.servers import wait_until

MODELS = {factor: scale(factor).to_onnx() for factor in (2, 3)}
names = st.sampled_from(["stateful-a", "stateful-b"])
transports = st.sampled_from(["auto", "grpc"])


@dataclass(eq=False)
class Held:
    owner: str
    network: str
    tensor: clinfer.SharedTensor
    made: Import


class Lifetimes(RuleBasedStateMachine):
    inputs, outputs = Bundle("inputs"), Bundle("outputs")

    def __init__(self, server):
        super().__init__()
        self.server = server
        self.clients = {transport: server.connect(transport=transport) for transport in ("auto", "grpc")}
        self.factors, self.alive, self.value = {}, set(), 0

    @initialize()
    def begin(self):
        self.load("stateful-a", 2)
        self.load("stateful-b", 3)

    @rule(name=names, factor=st.sampled_from(list(MODELS)))
    def load(self, name, factor):
        self.clients["auto"].load_network(MODELS[factor], name=name)
        self.factors[name] = factor

    @rule(name=names, factor=st.sampled_from(list(MODELS)))
    def unload_and_load(self, name, factor):
        network = self.clients["grpc"].network(name)
        network.unload()
        self.alive = {held for held in self.alive if held.network != name}
        with pytest.raises(clinfer.NotFoundError):
            network.run({"x": [[1]]})
        self.load(name, factor)

    @rule(target=inputs, owner=transports, name=names)
    def import_input(self, owner, name):
        return self._hold(owner, name, "x", self.clients[owner].network(name).import_inputs)

    @rule(target=outputs, owner=transports, name=names)
    def import_output(self, owner, name):
        return self._hold(owner, name, "y", self.clients[owner].network(name).import_outputs)

    @rule(caller=transports, held=inputs | outputs)
    def clear(self, caller, held):
        network = self.clients[caller].network(held.network)
        if held in self.alive:
            network.clear_imported(held.made)
            self.alive.remove(held)
        with pytest.raises(clinfer.NotFoundError):
            network.clear_imported(held.made)

    @rule(owner=transports)
    def reconnect(self, owner):
        self.clients[owner].close()
        self.clients[owner] = self.server.connect(transport=owner)
        self.alive = {held for held in self.alive if held.owner != owner}
        wait_until(lambda: self.server.metric("clinfer_imports") == len(self.alive))

    @rule(caller=transports, name=names, x=inputs | st.none(), y=outputs | st.none())
    def enqueue(self, caller, name, x, y):
        self.value += 1
        source, result = (held.tensor.array if held else np.empty((2, 2), "float32") for held in (x, y))
        source[...], result[...] = self.value, -1
        operands = {"x": x.made if x else source}, {"y": y.made if y else result}
        network = self.clients[caller].network(name)
        if all(held in self.alive and held.network == name for held in filter(None, (x, y))):
            network.run(*operands)
            assert (result == self.value * self.factors[name]).all()
        else:
            with pytest.raises((clinfer.NotFoundError, clinfer.InvalidArgumentError)):
                network.run(*operands)
            assert (result == -1).all()

    def teardown(self):
        for client in self.clients.values():
            client.close()
        wait_until(lambda: not self.server.metric("clinfer_imports"))

    def _hold(self, owner, name, port, importing):
        tensor = self.clients[owner].shared_tensor((2, 2), "float32")
        self.alive.add(held := Held(owner, name, tensor, importing({port: tensor})[port]))
        return held


def test_lifetimes(capped):
    runs = settings(max_examples=settings().max_examples // 10, stateful_step_count=30)
    run_state_machine_as_test(lambda: Lifetimes(capped), settings=runs)
