"""The arithmetic itself: pure functions of arrays, with no choices and no caches."""
