#include <pybind11/pybind11.h>
#include <string>
#include "toy.h"

namespace py = pybind11;
using unlocked = py::call_guard<py::gil_scoped_release>;

PYBIND11_MODULE(with_pybind11, module, py::mod_gil_not_used()) {
    module.def("race", &toy_race, unlocked());
    module.def("overloaded", [](const std::string &text) { return text; }).def("overloaded", &toy_race, unlocked());
    module.def("throw_", &toy_throw, unlocked());
    module.def("through_interface", [](int value) { return toy_interface()->race(value); }, unlocked());
    py::class_<Toy>(module, "Toy")
        .def(py::init<>())
        .def("race", &Toy::race, unlocked())
        .def("virtual_race", &Toy::virtual_race, unlocked());
}
