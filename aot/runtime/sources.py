"""The runtime's files, and how to compile them. Nothing here depends on the project."""

from pathlib import Path

FOLDER = Path(__file__).parent

# For the runtime, the generated code and the author's externs.
INCLUDE_DIRS = (FOLDER.parent, FOLDER / "include")

# Every library links these, beside the generated sources.
LIBRARY_SOURCES = tuple(sorted([*FOLDER.glob("library/*.cpp"), *FOLDER.glob("threads/*.cpp")]))
# And these, if it has GPU code.
CUDA_SOURCES = tuple(sorted(FOLDER.glob("cuda*.cpp")))
# And these, if it can load weights.
CHECKPOINT_SOURCES = tuple(sorted(FOLDER.glob("checkpoint/*.cpp")))
# The Python extension, which finds the library at import and does not link to it.
EXTENSION_SOURCES = tuple(sorted(FOLDER.glob("extension/*.cpp")))

# Copied as they are into each package.
PUBLIC_HEADERS = tuple(sorted(FOLDER.glob("include/aot/*.h")))
NUMPY_STYLE_FILES = (FOLDER / "package" / "_casting.py", FOLDER / "package" / "_gufunc.py")
WEIGHTS_FILE = FOLDER / "package" / "_weights.py"
PACKAGE_FILES = (
    *sorted({*FOLDER.glob("package/*.py")} - {*NUMPY_STYLE_FILES, WEIGHTS_FILE}),
    FOLDER / "package" / "_native.pyi",
)

COMPILE_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
)
# The pool's threads run the library's code, so it must outlive a `dlclose`.
LINK_FLAGS = ("-shared", "-Wl,-z,nodelete", "-pthread", "-ldl", "-lm")

# Places in the module's folder.
EXTENSION_FILE = "_native.abi3.so"
LIBRARY_FOLDER = "lib"
# The data file lies beside the library, with this in the place of `.so`.
DATA_SUFFIX = ".weights"
INCLUDE_FOLDER = "include"
