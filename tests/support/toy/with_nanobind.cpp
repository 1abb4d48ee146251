#include <nanobind/nanobind.h>
#include "toy.h"

namespace nb = nanobind;
using unlocked = nb::call_guard<nb::gil_scoped_release>;

NB_MODULE(with_nanobind, module) {
    module.def("race", &toy_race, unlocked());
    module.def("overloaded", [](nb::str text) { return text; }).def("overloaded", &toy_race, unlocked());
    module.def("throw_", &toy_throw, unlocked());
    module.def("through_interface", [](int value) { return toy_interface()->race(value); }, unlocked());
    nb::class_<Toy>(module, "Toy")
        .def(nb::init<>())
        .def("race", &Toy::race, unlocked())
        .def("virtual_race", &Toy::virtual_race, unlocked());
}
