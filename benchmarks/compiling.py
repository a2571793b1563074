"""XLA flags for the tests and the check, which spend more time compiling than running. JAX reads them at its start."""

from importlib.metadata import version

QUICK_COMPILING = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    # JAX 0.10 still has its older emitters, which compile in two thirds of the time.
    "--xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else "",
]
