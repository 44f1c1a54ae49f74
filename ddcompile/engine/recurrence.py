"""A recurrence: one short program of scalar arithmetic, run at each step, which hands some numbers to the next.

It is traced from Python that is written for `Tracer`s, and one kernel interprets it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.engine.jit import kernel
from ddcompile.model.expressions import apply
from ddcompile.model.regressions import ROUNDING, Tracer

ADD, MULTIPLY, DIVIDE, CANCEL, NEGATE, EQUAL, ROOT, COPY = range(8)
_CODES = {"+": ADD, "*": MULTIPLY, "/": DIVIDE, "-": CANCEL, "neg": NEGATE, "==": EQUAL, "sqrt": ROOT}
HEADER = 9  # numbers before the lists of a laid-out recurrence
OPERATION_WORK = 2  # nanoseconds

Step = Callable[[list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]]
Place = tuple[int, int]  # an address, and 1 if each step has its own number there, or else 0


@kernel
def scan(code: np.ndarray, at: np.uint64, numbers: np.ndarray, memory: np.ndarray) -> float:
    """The recurrence that `Recurrence.laid_out` put at this place of the code."""
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    header = code[at:]
    steps, backward, adding = header[0], header[1], header[2]
    constants, fixed, inputs, operations, outputs = header[3], header[4], header[5], header[6], header[7]
    end = header[8]
    program = header[HEADER:]
    for i in range(np.uint64(0), constants, two):
        memory[program[i]] = numbers[program[i + one]]
    for i in range(constants, fixed, two):
        memory[program[i]] = memory[program[i + one]]
    for turn in range(steps):
        step = steps - one - turn if backward else turn
        for i in range(fixed, inputs, two):
            memory[program[i]] = memory[program[i + one] + step]
        for i in range(inputs, operations, np.uint64(4)):
            operation = np.int64(program[i])
            x = memory[program[i + two]]
            y = memory[program[i + three]]
            if operation == MULTIPLY:
                x *= y
            elif operation == ADD:
                x += y
            elif operation == DIVIDE:
                x /= y
            elif operation == NEGATE:
                x = -x
            elif operation == CANCEL:
                x = 0.0 if abs(x - y) < ROUNDING * abs(x) else x - y
            elif operation == EQUAL:
                x = 1.0 if x == y else 0.0
            elif operation == ROOT:
                x = math.sqrt(x)
            memory[program[i + one]] = x
        for i in range(operations, outputs, three):
            place = program[i + one] + step * program[i + two]
            memory[place] = memory[program[i]] + (memory[place] if adding else 0.0)
        for i in range(outputs, end, two):
            memory[program[i]] = memory[program[i + one]]
    return 0.0


class Recurrence:
    """`step` takes the numbers that were carried and the step's inputs, and gives those to carry on and the outputs.

    Registers are numbered with the carried numbers first, and then the inputs. While tracing, an int is a register.
    """

    def __init__(self, step: Step, carried: int, inputs: int) -> None:
        self.step, self.carried, self.inputs = step, carried, inputs
        self._layout: tuple[Any, ...] = (None,)  # of the latest `run`, which the next is likely to repeat
        self._known: dict[tuple[Any, ...], int] = {}
        terms = [Tracer(register, self._apply) for register in range(carried + inputs)]
        after, outputs = step(terms[:carried], terms[carried:])
        self.outputs = [self._register(each) for each in outputs]
        # Copies let all of them be handed on at once.
        self.after = [self._line(COPY, register, register) for register in map(self._register, after)]
        self.size = carried + inputs + len(self._known)
        live = {*self.outputs, *self.after}
        self.lines: list[tuple[int, int, int, int]] = []
        self.constants: dict[int, float] = {}
        for (operation, *operands), register in reversed(self._known.items()):
            if register in live and operation is None:
                self.constants[register] = operands[0]
            elif register in live:
                self.lines.append((operation, register, operands[0], operands[1]))
                live.update(operands)
        self.lines.reverse()
        self.read = [place for place in range(inputs) if carried + place in live]

    def _line(self, *key: Any) -> int:
        return self._known.setdefault(key, self.carried + self.inputs + len(self._known))

    def _register(self, value: Any) -> int:
        value = value.value if isinstance(value, Tracer) else value
        return self._line(None, float(value)) if isinstance(value, float) else value

    def _apply(self, operator: str, *operands: int | float) -> int | float:
        x, y = operands[0], operands[-1]
        left, right = (each if isinstance(each, float) else math.nan for each in (x, y))
        if isinstance(x, float) and isinstance(y, float):
            return float(apply(operator, [np.asarray(each) for each in operands], finite=False))
        if (operator == "*" and right == 0) or (operator in "*/" and left == 0):
            return 0.0
        if right == (1 if operator in "*/" else 0) and operator != "==":
            return x
        if operator in "+*" and left == (operator == "*"):
            return y
        return self._line(_CODES[operator], self._register(x), self._register(y))

    @property
    def work(self) -> float:
        """About the nanoseconds that a step takes."""
        return OPERATION_WORK * (len(self.lines) + len(self.read) + len(self.outputs) + self.carried)

    @cached_property
    def _lines(self) -> np.ndarray:
        return np.array(self.lines, np.int64).reshape(-1, 4)

    def laid_out(
        self,
        steps: int,
        registers: int,
        constants: int,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        backward: bool = False,
        adding: bool = False,
        carry: int | None = None,
    ) -> np.ndarray:
        """The code for `scan`, with its registers, and its `numbers`, from these addresses on.

        It starts from the numbers at `carry`, or from zeros. With `adding`, the outputs are added to their places.
        """
        known = [(registers + register, constants + 1 + i) for i, register in enumerate(self.constants)]
        loads = [(registers + self.carried + place, *inputs[place]) for place in self.read]
        starts = [(registers + i, constants if carry is None else carry + i) for i in range(self.carried)]
        lists = (
            known + starts * (carry is None),
            [load[:2] for load in loads if not load[2]] + starts * (carry is not None),
            [load[:2] for load in loads if load[2]],
            self._lines + np.array([0, registers, registers, registers]),
            [(registers + register, *place) for register, place in zip(self.outputs, outputs, strict=True)],
            [(registers + i, registers + register) for i, register in enumerate(self.after)],
        )
        flat = [np.array(each, np.int64).ravel() for each in lists]
        header = steps, backward, adding, *np.cumsum(list(map(len, flat)))
        return np.concatenate([header, *flat]).astype(np.uint64)

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.array([0.0, *self.constants.values()])

    def run(
        self, carry: np.ndarray, inputs: Sequence[Any], steps: int, backward: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """What is carried out, and the outputs with axes (output, step). An input is a number, or one for each step."""
        sizes = tuple(getattr(each, "size", 1) for each in inputs)
        if (layout := self._layout)[0] != (key := (steps, backward, sizes)):
            ends = list(itertools.accumulate(sizes, initial=self.carried))
            places = [(start, int(end > start + 1)) for start, end in itertools.pairwise(ends)]
            outputs = [(ends[-1] + place * steps, 1) for place in range(len(self.outputs))]
            registers = ends[-1] + len(self.outputs) * steps
            code = self.laid_out(steps, registers, 0, places, outputs, backward, carry=0)
            self._layout = layout = key, code, ends[-1], registers
        _, code, first, registers = layout
        memory = np.empty(registers + self.size)
        np.concatenate([carry, *inputs], axis=None, out=memory[:first])
        scan(code, np.uint64(0), self.numbers, memory)
        carried = memory[registers : registers + self.carried].copy()
        return carried, memory[first:registers].reshape(len(self.outputs), steps)

    @cached_property
    def adjoint(self) -> Recurrence:
        """Reverse differentiation, to be run backward. It carries the derivatives by what this one carries.

        A step reads what this one was handed, its inputs and the derivatives by its outputs. It gives those by
        its inputs.
        """
        names = {code: name for name, code in _CODES.items()}
        given = self.carried + self.inputs

        def step(carried: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            values = dict(enumerate(inputs[:given])) | self.constants
            slopes: list[Any] = [0.0] * self.size
            for operation, out, a, b in self.lines:
                values[out] = (
                    values[a] if operation == COPY else inputs[0].of(names[operation], values[a], values[b])
                )
            for register, slope in zip(
                (*self.after, *self.outputs), (*carried, *inputs[given:]), strict=True
            ):
                slopes[register] += slope
            for operation, out, a, b in reversed(self.lines):
                slope = slopes[out]
                if operation == MULTIPLY:
                    slopes[a] += slope * values[b]
                    slopes[b] += slope * values[a]
                elif operation == DIVIDE:
                    slopes[a] += slope / values[b]
                    slopes[b] -= slope / values[b] * values[out]
                elif operation == ROOT:
                    slopes[a] += slope / (2.0 * values[out])
                elif operation != EQUAL:
                    slopes[a] += -slope if operation == NEGATE else slope
                    if operation in (ADD, CANCEL):
                        slopes[b] += slope if operation == ADD else -slope
            return slopes[: self.carried], slopes[self.carried : given]

        return Recurrence(step, self.carried, given + len(self.outputs))
