"""The headers and names in C++ and CUDA files, and the standard that a build script compiles them as."""

import pytest

from torch_api_check import check

NEW = "#include <ATen/ops/_safe_softmax.h>"  # came in 2.5


@pytest.fixture
def verdict(project):
    def verdict(source):
        project({"csrc/kernel.cu": source})
        report = check()
        assert report.failures == {}
        return [each.versions for each in report.findings], [each.versions for each in report.unchecked]

    return verdict


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_header_that_a_release_lacks(project, line_end):
    lines = ["\ufeff#include <torch/extension.h>", "#include <vector>", f"/* é */ {NEW}", '# include "THC/THC.h"']
    project({"csrc/op.cpp": line_end.join(lines).encode()})
    report = check()
    new, gone = report.findings
    assert (new.rule, new.versions, new.place.line) == ("missing-name", ("2.4",), 3)
    assert new.place.source[new.place.column - 1 : new.place.end_column - 1] == "ATen/ops/_safe_softmax.h"
    assert gone.message.startswith("The header `THC/THC.h` is in no torch release")
    assert (report.minimum, report.exit_status) == ("2.5", 1)


@pytest.mark.parametrize(
    "source",
    [
        f"// {NEW}",
        f"/* old:\n{NEW}\n*/",
        f"{NEW}  // torch-api: ignore",
        f"#if 0\n{NEW}\n#endif",
        f"#if TORCH_VERSION_MAJOR > 2 || \\\n (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR >= 5)\n{NEW}\n#endif",
        f"#if !(TORCH_VERSION_MINOR >= 5)\n#else\n{NEW}\n#endif",
        f"#if TORCH_VERSION_MINOR < 5\n#elif defined(WITH_CUDA)\n{NEW}\n#endif",
        f"#if __has_include(<ATen/ops/_safe_softmax.h>)\n{NEW}\n#endif",
        f"#define V (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)\n#if V >= 205\n{NEW}\n#endif",
        f"#if TORCH_VERSION_MINOR < 5\n#error too old\n#endif\n{NEW}",
        "#include <torch/nn/../torch.h>",
        "at::Tensor f() { return at::zeros({1}, torch::kFloat32).to(at::kBFloat16); }",
        "auto key = c10::DispatchKey::AutogradPrivateUse1; other::at::gone(); vector.at(1);",
        '#include <ATen/ATen.h>\nputs("at::gone"); // AT_CHECK(x)',
        "#if TORCH_VERSION_MINOR >= 5\nat::_safe_softmax(x, 0);\n#endif",
        "#define NEVER_USED(x) AT_CHECK(x)",
        "AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), name, body);",
        "#include <ATen/hip/impl/HIPGuardImplMasqueradingAsCUDA.h>",
    ],
)
def test_guarded_or_no_include(verdict, source):
    assert verdict(source) == ([], [])


@pytest.mark.parametrize(
    "source",
    [
        f"#ifndef KERNEL_H\n#define KERNEL_H\n{NEW}\n#endif",
        f"#if !defined(KERNEL_H)\n#define KERNEL_H\n#ifdef __cplusplus\n{NEW}\n#endif\n#endif",
        f"#if TORCH_VERSION_MINOR >= 4\n{NEW}\n#endif",
        f"#ifdef WITH_CUDA\n#endif\n{NEW}",
        f'const char* all = "/*";\n{NEW}\n/* */',
        f"{NEW}  // torch-api: ignore[deprecated]",
        f"#endif\n{NEW}",
        "return ::at::_safe_softmax(x, 0);",
        "#define SOFTMAX(x) \\\n at::_safe_softmax(x, 0)\nSOFTMAX(y);",
    ],
)
def test_not_guarded(verdict, source):
    assert verdict(source) == ([("2.4",)], [])


@pytest.mark.parametrize("guard", ["#ifdef NEW_TORCH", "#if AT_LEAST(2, 5)", "#ifdef OLD_TORCH\n#else"])
def test_a_macro_from_elsewhere_leaves_it_unchecked(verdict, guard):
    assert verdict(f"{guard}\n{NEW}\n#endif") == ([], [("2.4",)])


def test_a_header_of_the_projects_own(project, verdict):
    project({"vendor/THC/THC.h": ""})
    assert verdict("#include <THC/THC.h>") == ([], [])


def test_a_file_for_a_vendors_build(project):
    project({"csrc/musa/helper.hpp": f"#include <THC/THCAtomics.muh>\n{NEW}"})
    assert [finding.name for finding in check().findings] == ["ATen/ops/_safe_softmax.h"]


def test_a_name_that_no_release_has_and_a_dispatch_on_a_type(project):
    project({"op.cu": "AT_CHECK(x);\nAT_DISPATCH_ALL_TYPES_AND(at::kHalf,\n  inputs[0].type(), name, body);"})
    gone, dispatch = check().findings
    assert gone.message.startswith("`AT_CHECK` is in no torch release")
    assert (dispatch.rule, dispatch.versions[0], dispatch.place.line, dispatch.place.column) == (
        "missing-argument",
        "2.6",
        3,
        13,
    )


@pytest.mark.parametrize(
    ("path", "supply"),
    [
        ("compat.h", "#ifndef AT_CHECK\n#define AT_CHECK TORCH_CHECK\n#endif"),
        ("setup.py", "flags = ['-DAT_CHECK=TORCH_CHECK']"),
    ],
)
def test_a_name_that_the_project_supplies(project, verdict, path, supply):
    project({path: supply})
    findings, unchecked = verdict("AT_CHECK(x);")
    assert (findings, len(unchecked)) == ([], 1)


def test_a_name_in_a_namespace_of_torch_that_the_project_opens(project, verdict):
    project({"ours.h": "namespace at { namespace native { void our_kernel(); } }"})
    assert verdict("at::native::our_kernel();")[0] == []


def test_a_file_in_utf_16_is_a_failure(project):
    project({"op.cpp": NEW.encode("utf-16")})
    assert "UTF-16" in "".join(check().failures.values())


def build_script(lines):
    head = "from setuptools import Extension\nfrom torch.utils.cpp_extension import CUDAExtension\n"
    return f"{head}{lines}\nCUDAExtension('a', [], extra_compile_args=flags)"


def test_the_standard_in_a_build_script(project, expect):
    project({"op.cpp": "#include <torch/extension.h>", "kernel.cu": "#include <cuda.h>"})
    expect(
        build_script("flags = ['-std=c++14']  # old-standard 2.4 to 2.16"),
        newer=build_script("cxx = ['/std:c++17']  # old-standard 2.14 to 2.16\nflags = {'cxx': cxx}"),
        only_cuda=build_script("cuda = ['-std=c++14']\nflags = {'nvcc': cuda}"),
        chosen=build_script("flags = ['-std=c++20' if torch.__version__ >= '2.14' else '-std=c++17']"),
        replaced=build_script("flags = ['-std=c++17']  # unchecked\nif modern: flags = ['-std=c++20']"),
        tested=build_script("flags = [flag for flag in given if flag != '-std=c++14']"),
        without_torch=build_script("plain = ['-std=c++11']\nExtension('b', [], extra_compile_args=plain)"),
    )


def test_the_standard_is_free_where_no_source_includes_a_main_header(project, expect):
    project({"op.cpp": "#include <torch/csrc/stable/library.h>  // torch-api: ignore"})
    expect(build_script("flags = ['-std=c++17']"))


@pytest.mark.parametrize(
    ("test", "may_choose"),
    [
        ("torch.__version__ >= '2.6'", True),
        ("torch.__version__ < '2.5'", True),
        ("torch.__version__ >= '2.4'", False),
        ("torch.cuda.is_available()", False),
    ],
)
def test_a_build_that_may_choose_its_files_by_the_version(project, verdict, test, may_choose):
    project({"build.py": f"import torch.utils.cpp_extension\nsources = first() if {test} else second()"})
    errors, unchecked = verdict(f"{NEW}\n#include <THC/THC.h>")
    assert (("2.4",) in errors, unchecked) == ((False, [("2.4",)]) if may_choose else (True, []))
    assert any("2.16" in versions for versions in errors)
