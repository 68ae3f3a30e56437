"""Writes a model's kernels as tables for `templates/programs.c`, and the C that tests what a device has."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

from texelc.runtime.build import requirements
from texelc.runtime.format import steps
from texelc.runtime.format.plan import ArenaImage, Kernel, Plan, Texture
from texelc.tools.export.plans import PlanWriter
from texelc.tools.export.text import Numbers, array, literal, pieces

_NVIDIA = 'has_extension(m, "cl_nv_device_attribute_query") && limit(m, CL_DEVICE_NV_MAJOR)'
FEATURE_TESTS = {
    "amd_swizzle": 'is_amd(m, "gfx")',
    "amd_wmma_gfx11": 'is_amd(m, "gfx11")',
    "amd_wmma_gfx12": 'is_amd(m, "gfx120")',
    "arm_mmul": 'has_extension(m, "cl_arm_matrix_multiply")',
    "dot_arm": 'has_extension(m, "cl_arm_integer_dot_product_accumulate_int8")',
    "dot_khr": 'has_extension(m, "cl_khr_integer_dot_product") && version(m, CL_DEVICE_VERSION) >= 30',
    "dot_qcom": 'has_extension(m, "cl_qcom_dot_product8")',
    "fp16": 'has_extension(m, "cl_khr_fp16")',
    "fp64": 'has_extension(m, "cl_khr_fp64")',
    "image_from_buffer": 'has_extension(m, "cl_khr_image2d_from_buffer") && limit(m, CL_DEVICE_PITCH)',
    "intel_dpas_8": "dpas_lanes(m) == 8",
    "intel_dpas_16": "dpas_lanes(m) == 16",
    "intel_shuffle": 'has_extension(m, "cl_intel_subgroups")',
    "khr_shuffle": 'has_extension(m, "cl_khr_subgroup_shuffle") && version(m, CL_DEVICE_VERSION) >= 30',
    "ptx_wgmma": f"{_NVIDIA} == 9",
    **dict.fromkeys(("ptx_async_copy", "ptx_chains", "ptx_dp4a", "ptx_mma", "ptx_shuffle"), f"{_NVIDIA} >= 8"),
    "x86_avx2": 'has_extension(m, "cl_intel_vec_len_hint") && HAS_AVX2',
    "x86_vnni": 'has_extension(m, "cl_intel_vec_len_hint") && HAS_VNNI',
    **dict.fromkeys(("arena_offsets", "prefetch", "x86_pairs"), "1"),  # They change only how fast a kernel is.
}
"""For each target feature, this is the C condition under which a device has it."""
_BITS = {name: 1 << number for number, name in enumerate(FEATURE_TESTS)}


def key_of(kernel: Kernel) -> str:
    """Returns what names a kernel's binary in the cache."""
    return hashlib.sha256(repr((kernel.source, kernel.options)).encode()).hexdigest()[:32]


def _program_row(kernel: Kernel, source: int, self_test: int) -> str:
    """Returns a `program_spec`, whose text is the array of this number."""
    texts = ", ".join(map(literal, (kernel.name, kernel.options, key_of(kernel))))
    features = sum(_BITS.get(name, 0) for name in set(kernel.features))
    count = f"sizeof source_{source} / sizeof(char *) - 1"
    return f"{{{texts}, {count}, source_{source}, {kernel.language}, {features:#x}ull, {self_test}}}"


def tables(writer: PlanWriter) -> Iterator[str]:
    """Programs that differ only in their flags share their text."""
    sources, programs = Numbers[str](), writer.programs
    rows = [
        _program_row(each, sources[each.source], programs[each.self_test] if each.self_test else -1)
        for each in programs
    ]
    yield from (array(f"char *const source_{number}", pieces(text), "NULL") for text, number in sources.items())
    yield array("program_spec program_specs", rows, "{NULL, NULL, NULL, 0, NULL, 0, 0, 0}")
    yield array("char *const feature_names", map(literal, FEATURE_TESTS), "NULL")
    yield array("choice_spec choice_specs", (f"{{{program}, {items}}}" for program, items in writer.choices), "{0, 0}")
    yield array("int choices_of_launches", (", ".join(map(str, own)) for own in writer.launches), "0")
    yield array("int first_choices", map(str, itertools.accumulate(map(len, writer.launches), initial=0)), "0")


def device_checks(plans: Sequence[Plan]) -> Iterator[str]:
    """Yields the statements that note a device's features, and that refuse one which cannot run the plans."""
    leaves = [leaf for plan in plans for leaf in steps.leaves_of(plan)]
    yield from (f"if ({test}) m->features |= {_BITS[name]:#x}ull;" for name, test in FEATURE_TESTS.items())
    for feature in sorted({each for leaf in leaves for each in leaf.features} & FEATURE_TESTS.keys()):
        what = literal(f'the feature "{feature}"')
        yield f"need(m, (m->features & {_BITS[feature]:#x}ull) != 0, {what});"
    layouts = (port.layout for leaf in leaves for port in (*leaf.inputs, *leaf.outputs))
    used = (*layouts, *(each for leaf in leaves for each in steps.arguments(leaf)))
    if any(leaf.images for leaf in leaves) or any(
        isinstance(each, ArenaImage | Texture) or getattr(each, "image", None) for each in used
    ):
        yield 'need(m, limit(m, CL_DEVICE_IMAGES) != 0, "images");'
    items = max(map(requirements.least_work_group, leaves), default=1)
    yield f'need(m, limit(m, CL_DEVICE_WORK_GROUP) >= {items}, "work-groups of {items} items");'
    if local := max((leaf.local_memory for leaf in leaves), default=0):
        yield f'need(m, limit(m, CL_DEVICE_LOCAL_MEMORY) >= {local}, "{local} bytes of local memory");'
