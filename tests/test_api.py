import pkgutil

import recjobs


def test_no_submodule_shadows_a_public_function():
    """Importing a submodule would replace the package's attribute of that name."""
    assert not {module.name for module in pkgutil.iter_modules(recjobs.__path__)} & set(recjobs.__all__)
