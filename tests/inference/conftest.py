from tests.engine.conftest import optimised, quick_compiling

__all__ = ["optimised", "quick_compiling"]
