import sys
from pathlib import Path

from support.stand_in import cublas
from support.stand_in.kernels import compile_library

# The process is Python's, so each function can be written in Python.
FINDER = """
void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *, ...);
void *PyLong_AsVoidPtr(void *), PyGILState_Release(int), PyErr_Print(void), abort(void);
int PyGILState_Ensure(void);
static void *find(const char *name) {
  int state = PyGILState_Ensure();
  void *module = PyImport_ImportModule("support.stand_in.entry");
  void *found = module ? PyObject_CallMethod(module, "address_of", "s", name) : 0;
  if (!found) PyErr_Print(), abort();
  void *address = PyLong_AsVoidPtr(found);
  PyGILState_Release(state);
  return address;
}
"""
# The bindings ask for each of the driver's by name.
DRIVER = """
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
  *function = find(name);
  if (status) *status = !*function;
  return 0;
}
int cuInit(unsigned flags) { return ((int (*)(unsigned))find("cuInit"))(flags); }
int cuGetExportTable(void) { return 801; }  // NVRTC asks for the driver's cache, which is not supported
"""
# Each of cuBLASLt's takes at most 16 arguments, and all are passed as integers.
PARAMETERS, ARGUMENTS = (", ".join(f"{kind}a{number}" for number in range(16)) for kind in ("long ", ""))
LIBRARY = "\n".join(
    f'long {name}({PARAMETERS}) {{ return ((long (*)({PARAMETERS}))find("{name}"))({ARGUMENTS}); }}'
    for name in cublas.FORWARDED + cublas.REPLACED
)

(folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
for name, source in (("libcuda.so.1", DRIVER), ("libcublasLt.so.13", LIBRARY)):
    compile_library(FINDER + source, "c", folder / name, f"-Wl,-soname,{name}")
