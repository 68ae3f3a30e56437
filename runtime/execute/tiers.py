"""Runs a plan in whichever of its tiers suits the sizes."""

from dataclasses import replace

import pyopencl as cl

from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import Executable, Observer, Traced
from texelc.runtime.execute.workspace import Held, Workspace, activation_bytes
from texelc.runtime.format import general, steps
from texelc.runtime.format.plan import Input, Output, Plan, Program, Weight


def build_kernels(plan: Plan, workspace: Workspace, progress: Progress | None) -> None:
    """Builds the kernels of every part and tier together, so that no later size has to wait for the driver."""
    if len(leaves := general.leaves_of(plan)) > 1:
        workspace.chooser.choose([(leaf, launch) for leaf in leaves for launch in steps.enqueued(leaf)], progress)


class Tiers:
    """A general plan needs `resize` before its first run, and every port that is used needs `point_at`."""

    def __init__(
        self, program: Program, workspace: Workspace, status: Memory = None, progress: Progress | None = None
    ) -> None:
        self.plan = plan = program.plan
        tiers = (replace(program, plan=tier) for tier in general.leaves_of(plan))
        self._tiers = [Executable(tier, workspace, status, progress) for tier in tiers]
        self.executable = self._tiers[0]
        self._sizes: general.Sizes = {}

    @property
    def weights(self) -> dict[Weight, Held]:
        return {weight: held for tier in self._tiers for weight, held in tier.weights.items()}

    @property
    def activation_bytes(self) -> int:
        """Its arenas and images take so much at the present sizes."""
        return sum(map(activation_bytes, self.executable.blocks))

    def resize(self, sizes: general.Sizes) -> None:
        """Sets the values of the plan's symbols for the runs that follow."""
        if sizes != self._sizes:
            self._sizes = {}
            self.executable = self._tiers[general.tier_at(self.plan, sizes)]
            self.executable.resize(sizes)
            self._sizes = dict(sizes)

    def point_at(self, port: Input | Output, memory: Memory) -> None:
        for tier in self._tiers:
            tier.point_at(port, memory)

    def enqueue(self) -> cl.Event | None:
        return self.executable.enqueue()

    def trace(self, queue: cl.CommandQueue, observer: Observer | None = None) -> list[Traced]:
        return self.executable.trace(queue, observer)
