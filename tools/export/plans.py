"""Writes each plan as C functions, which call the helpers of `templates/steps.c`."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from texelc.runtime.format import general, host_steps, layouts, steps
from texelc.runtime.format import plan as plans
from texelc.runtime.format.checks import Check
from texelc.runtime.format.plan import Plan, Port, Texture
from texelc.runtime.format.signature import Signature
from texelc.runtime.sizes.dim import Size, Symbol, is_open, lower, symbols_in, upper
from texelc.runtime.sizes.formulas import spelled
from texelc.tools.export.text import Numbers, indented, literal


def texels(dtype: str) -> str:
    return f"CL_{dtype.upper()}"


def _folded(function: str, operands: Iterable[str]) -> str:
    return functools.reduce(f"{function}({{}}, {{}})".format, operands)


class PlanWriter:
    """It numbers all that the plans of one model name, so that they share it."""

    def __init__(self, signature: Signature, has_budget: bool) -> None:
        self.has_budget = has_budget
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
        """The launches of each leaf are a sequence, which a driver may record."""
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
        limits = enumerate(plan.slot_limits, count + len(plan.outputs))
        self.slots = max(self.slots, count + len(plan.outputs) + len(plan.slot_limits))
        lines = [f"limit_slot(m, {slot}, {most});" for slot, most in limits]
        lines += self._host_steps(steps.host_steps(plan))
        lines += (self._describe(slot, port) for slot, port in enumerate(plan.outputs, count) if steps.has_flow(plan))
        functions = self._define("int", "fits", self._fit(plan)), self._define("void", "plan", lines)
        self.checks += plan.checks
        words = len(self.checks) - len(plan.checks), len(plan.checks)
        return f"{{{', '.join(map(str, (*functions, *words, int(steps.has_flow(plan)))))}}}"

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
        yield f"m->needed_bytes = {sum(plan.slot_limits)};"
        if not steps.is_leaf(plan):
            yield from self._guards(plan)
        yield from self._leaf_limits(steps.host_steps(plan), set(general.symbols_of(plan)), plan)
        known = set(general.symbols_of(plan))
        yield from (self._describe(slot, port, known) for slot, port in enumerate((*plan.inputs, *plan.outputs)))
        for slot, port in enumerate(plan.outputs, len(plan.inputs)):
            if port.name not in self._public_outputs:
                yield f"m->in_place[{slot}] = {int(port.in_place)}, m->is_unchanged[{slot}] = {int(port.unchanged)};"
        yield "return 1;"

    def _guards(self, plan: Plan, *others: Size) -> list[str]:
        """Returns a block that tests a plan's guards, and notes that it needs some more bytes."""
        self.locals = needed = {name: self.least_stretch(needs) for name, needs in plan.stretches.items()}
        lines = [f"const int64_t {name} = {need};" for name, need in needed.items()]
        lines += [f"(void){name};" for name in needed]
        lines += [f"if ({self.size(guard)} < 0) return 0;" for guard in plan.guards]
        lines += [f"m->needed_bytes = greatest(m->needed_bytes, {self.size(each)});" for each in others]
        self.locals = ()
        return ["{", *indented(lines), "}"] if plan.guards or others else []

    def _leaf_limits(self, own: Sequence[plans.Step], known: set[Symbol], plan: Plan) -> Iterator[str]:
        """Yields what `general.is_served` and `general.needed_bytes` do for the leaves whose sizes are `known`."""
        for step in own:
            if isinstance(step, plans.Call) and known.issuperset(general.symbols_of(leaf := step.plan)):
                needs = [general.block_bytes(leaf) + sum(plan.slot_limits)] if self._state else []
                yield from self._guards(replace(leaf, guards=()) if steps.has_flow(plan) else leaf, *needs)
            elif (
                isinstance(step, plans.Branch) and step.chooses_tier and known.issuperset(symbols_in([step.condition]))
            ):
                yield from self._branch(step, lambda side: self._leaf_limits(side, known, plan))
            elif isinstance(step, plans.Branch | plans.Loop):
                inner = step.body if isinstance(step, plans.Loop) else step.then + step.otherwise
                yield from self._leaf_limits(inner, known, plan)

    def _branch(self, step: plans.Branch, lines_of: Callable[[Sequence[plans.Step]], Iterable[str]]) -> list[str]:
        then, otherwise = list(lines_of(step.then)), list(lines_of(step.otherwise))
        lines = [f"if ({self.size(step.condition)} > 0) {{", *indented(then), "} else {", *indented(otherwise), "}"]
        return lines if then or otherwise else []

    def _host_steps(self, own: Sequence[plans.Step]) -> Iterator[str]:
        for step in own:
            match step:
                case plans.Call():
                    yield from self._call(step)
                case host_steps.Read(slot, dtype, count, into, origin):
                    self.numbers = max(self.numbers, count)
                    yield f"read_numbers(m, {slot}, {np.dtype(dtype).itemsize}, {count});"
                    yield from (self._give(size, f"m->numbers[{at}]", origin) for at, size in enumerate(into))
                case host_steps.Assign(into, choices, origin, greatest):
                    yield self._give(
                        into, _folded("greatest" if greatest else "least", map(self.size, choices)), origin
                    )
                case host_steps.Require(fact, origin):
                    yield f"require(m, {self.size(fact)}, {literal(host_steps.node_of(origin))});"
                case host_steps.Copy(source, to, size, offset):
                    self.slots = max(self.slots, source + 1, to + 1)
                    yield f"copy(m, {source}, {to}, {self.sizes([size, offset])});"
                case host_steps.Draw(slot):
                    self.slots = max(self.slots, slot + 1)
                    yield f"draw(m, {slot});"
                case plans.Branch():
                    yield from self._branch(step, self._host_steps)
                case plans.Loop(conditions, body):
                    tests = "".join(f" && {self.size(each)} > 0" for each in conditions)
                    yield from (f"while (!m->status{tests}) {{", *indented(self._host_steps(body)), "}")

    def _give(self, into: Size, number: str, origin: str) -> str:
        checked = f"served(m, {number}, {lower(into)}, {upper(into)}, {literal(host_steps.node_of(origin))})"
        for each in symbols_in([into]):
            return f"m->sizes[{self.symbols[each.name]}] = {checked} + ({each.low - lower(into)});"
        return f"{checked};"

    def _call(self, call: plans.Call) -> Iterator[str]:
        leaf, inputs, outputs = call.plan, call.inputs, call.outputs
        self.slots = max([self.slots, *(slot + 1 for slot in (*inputs, *outputs))])
        for slot, port in zip(outputs, leaf.outputs, strict=True):
            if isinstance(port.layout, Texture):
                image = layouts.image_for(port.shape, port.layout.dtype)
                yield f"image_room(m, {slot}, {self.sizes([image.width, image.height])});"
            else:
                yield f"room(m, {slot}, {self.size(layouts.byte_range(port)[1])}, 0);"
        yield f"{self._define('void', 'steps', list(_Steps(self, leaf, inputs, outputs).lines()))}(m);"
        self.locals = ()


class _Steps:
    """It writes the steps of one leaf."""

    def __init__(self, writer: PlanWriter, leaf: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._writer, self._leaf, self._inputs, self._outputs = writer, leaf, inputs, outputs
        self._number, seen = len(writer.functions), Counter[object]()

        def block(kind: object) -> int:
            seen[kind] += 1
            return writer.blocks[kind, seen[kind]]

        self._arenas = [block(each.holds_weights) for each in leaf.arenas]
        self._images = [block(each.dtype) for each in leaf.images]

    def lines(self) -> Iterator[str]:
        writer, leaf, size = self._writer, self._leaf, self._writer.size
        for name, needs in leaf.stretches.items():
            needed = writer.least_stretch(needs)
            most = needed if leaf.guards else max(1, *map(upper, needs))  # A guard may leave no room to spare.
            yield f"const int64_t {name} = stretch(m, {writer.stretches[self._number, name]}, {needed}, {most});"
        writer.locals = leaf.stretches
        yield from (f'require(m, {size(guard)}, "the plan");' for guard in leaf.guards)
        if writer.has_budget:
            arenas = zip(self._arenas, leaf.arenas, strict=True)
            yield from (f"want(m, {number}, {size(each.size)});" for number, each in arenas if not each.holds_weights)
            images = zip(self._images, map(layouts.image_bytes, leaf.images), strict=True)
            yield from (f"want(m, {number}, {size(needed)});" for number, needed in images)
            yield "keep_to_budget(m);"
        yield from (
            f"arena(m, {number}, {size(each.size)});" for number, each in zip(self._arenas, leaf.arenas, strict=True)
        )
        for number, image in zip(self._images, leaf.images, strict=True):
            yield f"grow_image(m, &m->blocks[{number}], {self._image(image)});"
        first = len(writer.launches)
        yield f"choose_kernels(m, {first}, {first + sum(all(each.global_size) for each in steps.enqueued(leaf))});"
        for step in leaf.steps:
            if isinstance(step, plans.Upload):
                place = f"{self._arenas[step.to.arena]}, {size(step.to.offset)}"
                yield f"stream(m, {writer.weights[step.weight]}, {place});"
            elif isinstance(step, plans.Launch | plans.Chain):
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
        writer, kernel = self._writer, self._leaf.kernels[choice.kernel]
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
