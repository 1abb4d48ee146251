# cython: language_level=3, freethreading_compatible=True
cdef extern from "toy.h" nogil:
    int toy_race(int)
    int toy_throw(int) except +


def race(int value):
    with nogil:
        value = toy_race(value)
    return value


def throw_(int value):
    with nogil:
        toy_throw(value)


cdef class Toy:
    def race(self, value):
        return race(value)

    def __dealloc__(self):
        toy_race(-1)
