"""Spares Triton's interpreter some repeated work, which is over half of its time."""

from unittest import mock

from triton.runtime import interpreter


def patch_the_language_once_a_launch():
    """The interpreter scans and patches `triton.language` anew at each call of a device function."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def launch_and_remember(*args, **kwargs):
        patched = {}

        def patch_once(function):
            module = id(function.__globals__)  # whose imports decide what is patched
            if module not in patched:
                patched[module] = patch(function)
            return patched[module]

        with mock.patch.object(interpreter, "_patch_lang", patch_once):
            return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_and_remember
