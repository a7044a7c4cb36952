"""Leaves out those of Triton's passes that a generated kernel gives no work.

Triton verifies the whole kernel after each of its 70 passes, so the idle ones take a third of its
time. A pass that is not named here always runs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

# No generated kernel has clusters of blocks, or warps with different roles.
_FOR_CLUSTERS_AND_ROLES = """
    assign_cga_layouts plan_cta optimize_cta_locality cluster_barrier_mbar_allocator
    initialize_ws_cluster_barriers hopper_warpspec warp_specialize_to_llvm
"""
# The first inliner leaves one function. Gluon's has the same name, and runs later.
_FOR_CALLS = "gluon.inliner symbol_dce"
# From sm_90 on, copies and products may run apart from the threads.
_FOR_SM_90 = "fence_insertion proxy_fence_insertion hoist_mbarrier_lifecycle"
_FOR_SM_100 = """
    allocate_tensor_memory check_matmul_two_cta interleave_tmem lower_mma optimize_tmem_layouts
    tmem_barrier_insertion tmem_load_reduce tmem_wait_insertion
"""
_FOR_DESCRIPTORS = "rewrite_tensor_descriptor_to_pointer optimize_descriptor_encoding"
_FOR_PRODUCTS = """
    f32_dot_tc accelerate_matmul optimize_dot_operands prefetch reduce_data_duplication
"""
_FOR_PIPELINES = "fuse_nested_loops assign_latencies schedule_loops pipeline coalesce_async_copy"
_FOR_CONTROL_FLOW = "loop_unroll triton_licm optimize_thread_locality combine_tensor_select_and_if"


@contextmanager
def without_idle_passes(kernel: Any, capability: int) -> Iterator[None]:
    """For a kernel that has just left the front end. A pass that then follows itself goes too."""
    from triton._C.libtriton import nvidia, passes

    idle, added = _idle_passes(kernel.str_nodebug(), capability), list[object]()

    def add_unless_idle(group: str, name: str, add: Callable[..., None], *arguments: Any) -> None:
        if idle.isdisjoint([name, f"{group}.{name}"]) and added[-1:] != [(add, arguments)]:
            added.append((add, arguments))
            add(*arguments)

    members = (*vars(passes).items(), *vars(nvidia.passes).items())
    with ExitStack() as patches:
        for group, module in (x for x in members if isinstance(x[1], ModuleType)):
            filtered = {
                name: partial(add_unless_idle, group, name.removeprefix("add_"), add)
                for name, add in vars(module).items()
                if name.startswith("add_")
            }
            patches.enter_context(mock.patch.dict(vars(module), filtered))
        yield


def _idle_passes(ttir: str, capability: int) -> set[str]:
    has_products = "tt.dot" in ttir
    is_needed = {
        _FOR_CLUSTERS_AND_ROLES: False,
        _FOR_CALLS: False,
        _FOR_SM_90: capability >= 90,
        _FOR_SM_100: capability >= 100,
        _FOR_DESCRIPTORS: "tensordesc" in ttir,
        _FOR_PRODUCTS: has_products,
        _FOR_PIPELINES: has_products or "tt.num_stages" in ttir,
        _FOR_CONTROL_FLOW: "scf." in ttir,
    }
    return {name for names, needed in is_needed.items() if not needed for name in names.split()}
