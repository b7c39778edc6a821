"""Puts Python functions in the place of a Cython module's, for its callers in C too.

A Cython module finds another's functions in `__pyx_capi__` when it is imported. Each entry is
swapped for a few instructions that call Python: unlike a ctypes callback, they pass exceptions on.
"""

import ctypes
import re

from llvmlite import binding, ir

_OBJECT, _INT, _LONG = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
# Each C type, its letter in `Py_BuildValue`, and the result by which Cython tells of an error.
_TYPES = {
    "PyObject *": (_OBJECT, "O", None),
    "int": (_INT, "i", -1),
    "unsigned int": (_INT, "I", 0),
    "intptr_t": (_LONG, "L", 0),
    "size_t": (_LONG, "K", 0),
    "float": (ir.FloatType(), None, 0),
}
_kept = []  # the machine code and all that it points to, which destructors call even at exit
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


def interpose(module, functions):
    """Call it before the module's users are imported. Optional arguments are dropped."""
    code, api = ir.Module(), ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    point = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    for name, function in functions.items():
        _emit(code, name, name_of(module.__pyx_capi__[name]).decode(), function)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple().create_target_machine(opt=0)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(code)), target)
    engine.finalize_object()
    _kept.extend([engine, functions])
    for name, function in functions.items():
        address = engine.get_function_address(f"call_{name}")
        point(("PyCapsule_SetPointer", api))(module.__pyx_capi__[name], address)
        setattr(module, name, function)


def _emit(code, name, signature, function):
    result, parameters = re.match(r"(.*?) ?\((.*?)(?:void|int __pyx_skip)", signature).groups()
    returned, _, failure = _TYPES[result]
    kinds = [_TYPES[kind] for kind in parameters.split(", ")[:-1]]
    entry = ir.Function(code, ir.FunctionType(returned, [k[0] for k in kinds]), f"call_{name}")
    emit = ir.IRBuilder(entry.append_basic_block())

    def call(symbol, result, *arguments, more=()):
        kind = ir.FunctionType(result, [a.type for a in arguments], var_arg=bool(more))
        address = ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value
        return emit.call(emit.inttoptr(_LONG(address), kind.as_pointer()), [*arguments, *more])

    letters = ctypes.create_string_buffer(f"({''.join(k[1] for k in kinds)})".encode())
    _kept.append(letters)
    given = (_LONG(at).inttoptr(_OBJECT) for at in (id(function), ctypes.addressof(letters)))
    value = call("PyObject_CallFunction", _OBJECT, *given, more=entry.args)
    if returned is _OBJECT:
        return emit.ret(value)
    with emit.if_then(emit.icmp_unsigned("==", value, _OBJECT(None))):
        emit.ret(returned(failure))
    if result == "float":
        number = emit.fptrunc(call("PyFloat_AsDouble", ir.DoubleType(), value), returned)
    else:
        number = emit.trunc(call("PyLong_AsLongLong", _LONG, value), returned)
    call("Py_DecRef", ir.VoidType(), value)
    return emit.ret(number)
