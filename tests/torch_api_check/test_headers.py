"""The ``#include`` lines of C++ and CUDA files."""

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
        "#include <ATen/hip/impl/HIPGuardImplMasqueradingAsCUDA.h>",
    ],
)
def test_guarded_or_no_include(verdict, source):
    assert verdict(source) == ([], [])


@pytest.mark.parametrize(
    "source",
    [
        f"#ifndef KERNEL_H\n#define KERNEL_H\n{NEW}\n#endif",
        f"#if TORCH_VERSION_MINOR >= 4\n{NEW}\n#endif",
        f"#ifdef WITH_CUDA\n#endif\n{NEW}",
        f'const char* all = "/*";\n{NEW}\n/* */',
        f"{NEW}  // torch-api: ignore[deprecated]",
        f"#endif\n{NEW}",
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
