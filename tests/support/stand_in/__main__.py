import sys
from pathlib import Path

from support.stand_in.kernels import compile_library

# The bindings ask for each function by name. The process is Python's, so those can be written in Python.
LOADER = """
void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *, ...);
void *PyLong_AsVoidPtr(void *), PyGILState_Release(int), PyErr_Print(void), abort(void);
int PyGILState_Ensure(void);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
  int state = PyGILState_Ensure();
  void *module = PyImport_ImportModule("support.stand_in.entry");
  void *address = module ? PyObject_CallMethod(module, "address_of", "s", name) : 0;
  if (!address) PyErr_Print(), abort();
  *function = PyLong_AsVoidPtr(address);
  if (status) *status = !*function;
  PyGILState_Release(state);
  return 0;
}
"""

(folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
compile_library(LOADER, "c", folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
