"""import-linter finds cycles among siblings. This also finds those that pass through a package's `__init__.py`."""

import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("dalsegno", "callbacks", "llm", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, which names the modules
    assert order.index("llm.parallel.mesh") < order.index("dalsegno.training.setup")
