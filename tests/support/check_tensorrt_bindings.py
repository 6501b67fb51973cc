"""Compare the uses of TensorRT on standard input with the real bindings in the folder given. Prints what differs.

The bindings import without a GPU once libraries of the right names, with these entry points, are loaded.
"""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

ENTRY_POINTS = """createInferBuilder_INTERNAL createInferRuntime_INTERNAL createInferRefitter_INTERNAL
createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getPluginRegistry getBuilderPluginRegistry
getNvOnnxParserVersion initLibNvInferPlugins""".split()  # noqa: SIM905
# What a parameter's annotation may say when we pass a value of this type.
ACCEPTS = {"tuple": "Dims|tuple", "bytes": "[Bb]uffer", "int": "int|SupportsInt", "Logger": "ILogger"}


def import_bindings(folder, major):
    (folder / "stub.c").write_text("".join(f"void *{name}() {{ return 0; }}\n" for name in ENTRY_POINTS))
    for name in (f"lib{stem}.so.{major}" for stem in ("nvinfer", "nvinfer_plugin", "nvonnxparser")):
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "stub.c"], cwd=folder, check=True)
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
    sys.path.insert(0, str(folder))
    import tensorrt_bindings

    return tensorrt_bindings


def accepts(member, name, types):
    for signature in re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", member.__doc__):
        parameters = re.split(r", (?=\w+: )", signature)[1:]
        required = [parameter for parameter in parameters if " = " not in parameter]
        pairs = zip(types, (parameter.partition(": ")[2] for parameter in parameters), strict=False)
        if len(required) <= len(types) <= len(parameters) and all(re.search(ACCEPTS.get(t, t), p) for t, p in pairs):
            return True
    return False


def main():
    trt = import_bindings(Path(sys.argv[1]), sys.argv[2])
    given = json.load(sys.stdin)
    for owner, name, types in given["uses"]:
        member = getattr(getattr(trt, owner), name, None)
        if member is None or not (member.fset if types == "set" else accepts(member, name, types)):
            print(owner, name, types)
    if int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) != given["strongly_typed"]:
        print("STRONGLY_TYPED")
    for found in (trt.MemoryPoolType.WORKSPACE, trt.Logger.Severity.ERROR, trt.OnnxParser.num_errors, trt.__version__):
        assert found is not None
    assert trt.ICudaEngine.device_memory_size_v2 and trt.ExecutionContextAllocationStrategy.USER_MANAGED.name


if __name__ == "__main__":
    main()
