"""Writes each plan as C functions, which call the helpers of `templates/steps.c`."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from texelc.runtime.format import actions, general, layouts
from texelc.runtime.format import plan as plans
from texelc.runtime.format.checks import Check
from texelc.runtime.format.plan import Plan, Port, Signature, Texture
from texelc.runtime.sizes.dim import Size, Symbol, is_open, lower, symbols_in, upper
from texelc.runtime.sizes.formulas import spelled
from texelc.tools.export.text import Numbers, indented, literal


def texels(dtype: str) -> str:
    return f"CL_{dtype.upper()}"


def _folded(function: str, operands: Iterable[str]) -> str:
    return functools.reduce(f"{function}({{}}, {{}})".format, operands)


class PlanWriter:
    """It numbers all that the plans of one model name, so that they share it."""

    def __init__(self, signature: Signature) -> None:
        self._state = {each.input: each for each in signature.state}
        self._public_outputs = {each.name for each in signature.without_state().outputs}
        self.programs, self.weights = Numbers[plans.Kernel](), Numbers[plans.Weight]()
        self.symbols, self.stretches = Numbers[str](), Numbers[tuple[int, str]]()
        self.blocks, self.views = Numbers[tuple[object, int]](), Numbers[tuple[int, object, int]]()
        self.resident: set[plans.Weight] = set()
        self.checks: list[Check] = []
        """These are the checks of all plans. Each plan has a status buffer of its own."""
        self.choices = Numbers[tuple[int, int]]()
        """Each is the number of a program, and the items in its work-groups."""
        self.launches: list[list[int]] = []
        """For each launch, this has the numbers of its choices."""
        self.sequences = 0
        """The launches of each tier are a sequence, which a driver may record."""
        self.arguments = self.slots = self.numbers = 0
        self.functions: list[str] = []
        self.locals: Collection[str] = ()
        """The present function has these stretches as variables."""

    def size(self, size: Size) -> str:
        def name(each: Symbol) -> str:
            return each.name if each.name in self.locals else f"m->sizes[{self.symbols[each.name]}]"

        return spelled(size, name, "quotient({}, {})")

    def sizes(self, sizes: Iterable[Size]) -> str:
        return ", ".join(map(self.size, sizes))

    def least_stretch(self, needs: Iterable[Size]) -> str:
        return _folded("greatest", ["1", *map(self.size, needs)])

    def _variadic(self, sizes: Iterable[Size]) -> str:
        return "".join(f", (int64_t)({self.size(each)})" for each in sizes)

    def _define(self, result: str, kind: str, lines: Iterable[str]) -> str:
        """Adds a function, and returns its name."""
        body = "\n".join(indented(["(void)m;", *lines]))
        self.functions.append(f"static {result} {(name := f'{kind}_{len(self.functions)}')}(model *m) {{\n{body}\n}}\n")
        return name

    def write(self, plan: Plan) -> str:
        """Writes the functions of a plan, and returns its row in the table of plans."""
        count = len(plan.inputs)
        self.slots = max(self.slots, count + len(plan.outputs))
        whole = actions.Run(0, tuple(range(count)), tuple(range(count, count + len(plan.outputs))))
        lines = list(self._actions(plan.flow or [whole], plan.parts or [plan]))
        lines += (self._describe(slot, port) for slot, port in enumerate(plan.outputs, count) if plan.flow)
        functions = self._define("int", "fits", self._fit(plan)), self._define("void", "plan", lines)
        self.checks += plan.checks
        words = len(self.checks) - len(plan.checks), len(plan.checks)
        return f"{{{', '.join(map(str, (*functions, *words, int(bool(plan.flow)))))}}}"

    def _describe(self, slot: int, port: Port, known: set[Symbol] | None = None) -> str:
        shape = [size if known is None or known.issuperset(symbols_in([size])) else -1 for size in port.shape]
        if any(not is_open(size) and size < 0 for size in shape):
            extent: Sequence[Size] = 0, 0, 0
        elif isinstance(port.layout, Texture):
            image = layouts.image_for(port.shape, port.layout.dtype)
            extent = layouts.image_bytes(image), image.width, image.height
        else:
            extent = layouts.byte_range(port)[1], 0, 0
        return f"describe(m, {slot}, {self.sizes(extent)}, {len(shape)}{self._variadic(shape)});"

    def _fit(self, plan: Plan) -> Iterator[str]:
        def is_given(name: str, axis: int) -> bool:
            return name not in self._state or self._state[name].axis == axis

        slots = {port.name: slot for slot, port in enumerate(plan.inputs)}
        for each, (name, axis, step, start) in general.sources_of(plan, is_given).items():
            size = f"m->sizes[{self.symbols[each.name]}]"
            yield f"{size} = quotient(m->ports[{slots[name]}].shape[{axis}] - ({start}), {step});"
            yield f"if ({size} < {each.low} || {size} > {each.high}) return 0;"
        given = [port.name for port in plan.inputs if port.name not in self._state]
        for slot, port in enumerate(plan.inputs):
            yield f"if (!has_shape(m, {slot}{self._variadic(port.shape)})) return 0;"
            if port.value is not None:
                value = np.array(port.value, port.dtype).tobytes()
                yield f"if (!has_value(m, {given.index(port.name)}, {literal(value)}, {len(value)})) return 0;"
        for tier, condition in self._tiers(plan) if any(each.guards for each in general.tiers_of(plan)) else ():
            needed = {name: self.least_stretch(needs) for name, needs in tier.stretches.items()}
            self.locals = needed
            lines = [f"const int64_t {name} = {need};" for name, need in needed.items()]
            lines += [f"(void){name};" for name in needed]
            lines += [f"if ({self.size(guard)} < 0) return 0;" for guard in tier.guards]
            self.locals = ()
            yield from (f"{condition}{{", *indented(lines), "}")
        known = set(general.symbols_of(plan))
        yield from (self._describe(slot, port, known) for slot, port in enumerate((*plan.inputs, *plan.outputs)))
        for slot, port in enumerate(plan.outputs, len(plan.inputs)):
            if port.name not in self._public_outputs:
                yield f"m->in_place[{slot}] = {int(port.in_place)}, m->is_unchanged[{slot}] = {int(port.unchanged)};"
        yield "return 1;"

    def _tiers(self, plan: Plan) -> Iterator[tuple[Plan, str]]:
        """Yields each tier, the largest first, with the start of its branch."""
        for number, tier in enumerate(reversed(plan.tiers)):
            yield tier, f"{'else ' * bool(number)}if ({self.size(tier.surplus)} >= 0) "
        yield plan, "else " * bool(plan.tiers)

    def _actions(self, flow: Sequence[actions.Action], parts: Sequence[Plan]) -> Iterator[str]:
        for action in flow:
            match action:
                case actions.Run(part, inputs, outputs):
                    yield from self._run(parts[part], inputs, outputs)
                case actions.Read(slot, dtype, count, into, origin):
                    self.numbers = max(self.numbers, count)
                    yield f"read_numbers(m, {slot}, {np.dtype(dtype).itemsize}, {count});"
                    yield from (self._give(size, f"m->numbers[{at}]", origin) for at, size in enumerate(into))
                case actions.Assign(into, choices, origin, greatest):
                    yield self._give(
                        into, _folded("greatest" if greatest else "least", map(self.size, choices)), origin
                    )
                case actions.Require(fact, origin):
                    yield f"require(m, {self.size(fact)}, {literal(actions.node_of(origin))});"
                case actions.Copy(source, to, size, offset):
                    self.slots = max(self.slots, source + 1, to + 1)
                    yield f"copy(m, {source}, {to}, {self.sizes([size, offset])});"
                case actions.Draw(slot):
                    self.slots = max(self.slots, slot + 1)
                    yield f"draw(m, {slot});"
                case actions.Branch(condition, then, otherwise):
                    yield from (f"if (({self.size(condition)}) != 0) {{", *indented(self._actions(then, parts)))
                    yield from ("} else {", *indented(self._actions(otherwise, parts)), "}")
                case actions.Loop(conditions, body):
                    tests = "".join(f" && {self.size(each)} > 0" for each in conditions)
                    yield from (f"while (!m->status{tests}) {{", *indented(self._actions(body, parts)), "}")

    def _give(self, into: Size, number: str, origin: str) -> str:
        checked = f"served(m, {number}, {lower(into)}, {upper(into)}, {literal(actions.node_of(origin))})"
        for each in symbols_in([into]):
            return f"m->sizes[{self.symbols[each.name]}] = {checked} + ({each.low - lower(into)});"
        return f"{checked};"

    def _run(self, part: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> Iterator[str]:
        self.slots = max([self.slots, *(slot + 1 for slot in (*inputs, *outputs))])
        for slot, port in zip(outputs, part.outputs, strict=True):
            if isinstance(port.layout, Texture):
                image = layouts.image_for(port.shape, port.layout.dtype)
                yield f"image_room(m, {slot}, {self.sizes([image.width, image.height])});"
            else:
                yield f"room(m, {slot}, {self.size(layouts.byte_range(port)[1])}, 0);"
        for tier, condition in self._tiers(part):
            yield f"{condition}{self._define('void', 'steps', list(_Steps(self, tier, inputs, outputs).lines()))}(m);"
            self.locals = ()


class _Steps:
    """It writes the steps of one tier."""

    def __init__(self, writer: PlanWriter, tier: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._writer, self._tier, self._inputs, self._outputs = writer, tier, inputs, outputs
        self._number, seen = len(writer.functions), Counter[object]()

        def block(kind: object) -> int:
            seen[kind] += 1
            return writer.blocks[kind, seen[kind]]

        self._arenas = [block(each.holds_weights) for each in tier.arenas]
        self._images = [block(each.dtype) for each in tier.images]

    def lines(self) -> Iterator[str]:
        writer, tier, size = self._writer, self._tier, self._writer.size
        for name, needs in tier.stretches.items():
            needed = writer.least_stretch(needs)
            most = needed if tier.guards else max(1, *map(upper, needs))  # A guard may leave no room to spare.
            yield f"const int64_t {name} = stretch(m, {writer.stretches[self._number, name]}, {needed}, {most});"
        writer.locals = tier.stretches
        yield from (f'require(m, {size(guard)}, "the plan");' for guard in tier.guards)
        yield from (
            f"arena(m, {number}, {size(each.size)});" for number, each in zip(self._arenas, tier.arenas, strict=True)
        )
        for number, image in zip(self._images, tier.images, strict=True):
            yield f"grow_image(m, &m->blocks[{number}], {self._image(image)});"
        first = len(writer.launches)
        for step in tier.steps:
            if isinstance(step, plans.Upload):
                place = f"{self._arenas[step.to.arena]}, {size(step.to.offset)}"
                yield f"stream(m, {writer.weights[step.weight]}, {place});"
            elif not isinstance(step, plans.HostCall):
                yield from self._launch(step.launch if isinstance(step, plans.Chain) else step)
        yield f"submit(m, {writer.sequences}, {first}, {len(writer.launches)});"
        writer.sequences += 1

    def _launch(self, launch: plans.Launch) -> Iterator[str]:
        writer, number = self._writer, len(self._writer.launches)
        if not all(launch.global_size):
            return
        yield f"begin(m, {number}, {writer.arguments});"
        writer.launches.append(list(map(self._choice, launch.choices)))
        writer.arguments += len(launch.arguments)
        yield from indented(map(self._argument, launch.arguments))
        takers: dict[str, list[int]] = {}
        for position, choice in enumerate(launch.choices):
            takers.setdefault(self._enqueue(choice), []).append(position)
        *others, last = takers
        for call in others:
            condition = " || ".join(f"m->launches[{number}].chosen == {position}" for position in takers[call])
            yield f"  {'else ' * (call != others[0])}if ({condition}) {call}"
        yield f"  {'else ' * bool(others)}{last}"

    def _choice(self, choice: plans.Alternative) -> int:
        writer, kernel = self._writer, self._tier.kernels[choice.kernel]
        if kernel.self_test is not None:
            writer.programs.setdefault(kernel.self_test, len(writer.programs))
        return writer.choices[writer.programs[kernel], math.prod(choice.local_size or (0,))]

    def _enqueue(self, choice: plans.Alternative) -> str:
        grid, group = choice.global_size, choice.local_size
        if len(grid) == 1:
            return f"launch(m, {self._writer.size(grid[0])}, {group[0] if group else 0});"
        sizes = (*(*grid, 1, 1)[:3], *(*(group or (0,)), 1, 1)[:3])
        return f"launch_3d(m, {len(grid)}, {self._writer.sizes(sizes)});"

    def _image(self, image: plans.ImageSpec) -> str:
        return f"{texels(image.dtype)}, {self._writer.sizes([image.width, image.height])}"

    def _argument(self, argument: plans.Argument) -> str:
        writer, size = self._writer, self._writer.size
        match argument:
            case plans.Input(index):
                return f"pass_slot(m, {self._inputs[index]});"
            case plans.Output(index):
                return f"pass_slot(m, {self._outputs[index]});"
            case plans.WholeArena(index):
                return f"pass_block(m, {self._arenas[index]});"
            case plans.PooledImage(index):
                return f"pass_block(m, {self._images[index]});"
            case plans.Slice(arena, offset, length):
                view = writer.views[self._number, argument, 0]
                return f"pass_slice(m, {view}, {self._arenas[arena]}, {size(offset)}, {size(length)});"
            case plans.ArenaImage(arena, offset, pitch, image):
                view, _ = (writer.views[self._number, argument, each] for each in (0, 1))
                shape = self._image(image)
                return f"pass_arena_image(m, {view}, {self._arenas[arena]}, {size(offset)}, {pitch}, {shape});"
            case plans.Weight():
                writer.resident.add(argument)
                return f"pass_weight(m, {writer.weights[argument]});"
            case plans.Scalar(value, dtype):
                return f"pass_{dtype}(m, {size(value)});"
            case plans.Status():
                return "pass_status(m);"
            case plans.Table(values):
                return f"{{ const int64_t table[] = {{{writer.sizes(values)}}}; pass(m, table, sizeof table); }}"
