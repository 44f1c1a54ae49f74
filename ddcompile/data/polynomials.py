"""The data circuit evaluated in polynomials, whose unknowns are the slots.

Like terms merge at every node, so a chain with tied rows has far fewer terms than completions. A monomial is one whole
number with a field of bits for each unknown's power, so that multiplying monomials is adding numbers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ddcompile.data.circuit import DataCircuit
from ddcompile.data.flows import CircuitFlows

FIELD = np.dtype("<u4")  # holds one power
MOST_TERMS = 2**15  # of one node
FAINT = 1e-140  # coefficients that span more than this might underflow when two are multiplied
PROBE = 1e4  # a logarithm so large that any slot with it shows in every node above


class SlotPolynomial(NamedTuple):
    """The sum over terms of `exp(logs[term]) * product of slots ** powers[term]`."""

    slots: list[int]
    powers: np.ndarray
    logs: np.ndarray


class _NodePolynomial(NamedTuple):
    coefficients: dict[int, float]  # by monomial, with the largest at one
    log_scale: float


class _TooManyTermsError(Exception):
    pass


class CircuitPolynomials:
    """Nodes are worked out when a root first needs them. `products` counts the terms multiplied so far.

    `floors` has -inf for each slot that is always zero.
    """

    def __init__(self, circuit: DataCircuit, floors: np.ndarray) -> None:
        self.circuit = circuit
        self.products = 0
        probes = np.where(floors > -np.inf, np.array([[0.0], [PROBE]]), -np.inf)
        self.log_weights, raised = CircuitFlows(circuit, True).node_values(probes)
        self.constant = self.log_weights == raised
        self._leaves = len(circuit.slots) + len(circuit.constants)
        nodes, terms, width = circuit.buckets.T
        self._first_nodes = self._leaves + nodes.cumsum() - nodes
        self._first_operands = (nodes * terms * width).cumsum() - nodes * terms * width
        self._unknowns: list[int] = []  # slots, in the order of their fields
        self._nodes: dict[int, _NodePolynomial] = {}
        self._too_long: set[int] = set()

    def terms(self, root: int) -> SlotPolynomial | None:
        """A node's polynomial, unless it has too many terms."""
        waiting = [root]
        while waiting:
            if (node := waiting[-1]) in self._too_long:
                return None
            if node not in self._nodes:
                operands = self._operands(node)
                if missing := {operand for term in operands for operand in term} - self._nodes.keys():
                    waiting += missing
                    continue
                try:
                    self._nodes[node] = self._evaluated(node, operands)
                except _TooManyTermsError:
                    self._too_long.add(node)
                    return None
            waiting.pop()
        found = self._nodes[root]
        size = len(self._unknowns) * FIELD.itemsize
        used = 0
        for monomial in found.coefficients:
            used |= monomial
        columns = np.flatnonzero(np.frombuffer(used.to_bytes(size, "little"), FIELD))
        powers = [np.frombuffer(m.to_bytes(size, "little"), FIELD)[columns] for m in found.coefficients]
        logs = np.log(list(found.coefficients.values())) + found.log_scale
        slots = [self._unknowns[column] for column in columns.tolist()]
        return SlotPolynomial(slots, np.array(powers, np.int64).reshape(len(logs), len(slots)), logs)

    def _operands(self, node: int) -> list[list[int]]:
        """The operands of each of a node's terms. A node that no slot bears on needs none."""
        if node < self._leaves or self.constant[node]:
            return []
        bucket = self._first_nodes.searchsorted(node, "right") - 1
        _, terms, width = self.circuit.buckets[bucket].tolist()
        start = self._first_operands[bucket] + (node - self._first_nodes[bucket]) * terms * width
        operands = self.circuit.operands[start : start + terms * width].reshape(terms, width)
        return operands[(self.log_weights[operands] > -np.inf).all(axis=1)].tolist()

    def _evaluated(self, node: int, operands: list[list[int]]) -> _NodePolynomial:
        if self.constant[node]:
            return _NodePolynomial({0: 1.0}, float(self.log_weights[node]))
        if node < self._leaves:
            self._unknowns.append(int(self.circuit.slots[node]))
            return _NodePolynomial({1 << 8 * FIELD.itemsize * (len(self._unknowns) - 1): 1.0}, 0.0)
        return _sum([self._product(term) for term in operands])

    def _product(self, operands: list[int]) -> _NodePolynomial:
        factors = [self._nodes[operand] for operand in operands]
        (result, log_scale), *others = sorted(factors, key=lambda factor: len(factor.coefficients))
        for coefficients, scale in others:
            if len(result) * len(coefficients) > 16 * MOST_TERMS:
                raise _TooManyTermsError
            self.products += len(result) * len(coefficients) + 4
            merged: dict[int, float] = defaultdict(float)
            for left, weight in result.items():
                for right, other in coefficients.items():
                    merged[left + right] += weight * other
            result, log_scale = _normalised(merged, log_scale + scale)
        return _NodePolynomial(result, log_scale)


def _sum(terms: list[_NodePolynomial]) -> _NodePolynomial:
    top = max(term.log_scale for term in terms)
    total: dict[int, float] = defaultdict(float)
    for coefficients, log_scale in terms:
        scale = math.exp(log_scale - top)
        for monomial, coefficient in coefficients.items():
            total[monomial] += scale * coefficient
    return _normalised(total, top)


def _normalised(coefficients: dict[int, float], log_scale: float) -> _NodePolynomial:
    top = max(coefficients.values())
    if len(coefficients) > MOST_TERMS or min(coefficients.values()) < FAINT * top:
        raise _TooManyTermsError
    return _NodePolynomial(
        {monomial: value / top for monomial, value in coefficients.items()}, log_scale + math.log(top)
    )
