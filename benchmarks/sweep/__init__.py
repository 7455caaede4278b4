"""Times every public function, method and command as its input grows. See `__main__`."""
