// Takes the place of the real operator.h, and turns a binding file into a program that prints the
// signature of each kernel that it would register, in the words of a schema.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <iostream>
#include <optional>
#include <string>
#include <tuple>

namespace normkern {

struct Library {};

// A type that is missing here does not compile.
template <class T>
struct Spelling;

#define NORMKERN_SPELL(type, word)            \
  template <>                                 \
  struct Spelling<type> {                     \
    static std::string get() { return word; } \
  }

NORMKERN_SPELL(void, "");
NORMKERN_SPELL(bool, "bool ");
NORMKERN_SPELL(int64_t, "int ");
NORMKERN_SPELL(double, "float ");
NORMKERN_SPELL(torch::stable::Tensor, "Tensor ");

template <class T>
struct Spelling<std::optional<T>> {
  static std::string get() { return "optional " + Spelling<T>::get(); }
};

template <class... Types>
struct Spelling<std::tuple<Types...>> {
  static std::string get() { return (std::string() + ... + Spelling<Types>::get()); }
};

template <class Result, class... Arguments>
struct Spelling<Result (*)(Arguments...)> {
  static std::string get() {
    return Spelling<std::tuple<Arguments...>>::get() + "-> " + Spelling<Result>::get();
  }
};

template <auto kFunction>
void implement(Library&, const std::string& name) {
  std::cout << name << ":" << Spelling<decltype(kFunction)>::get() << std::endl;
}

}  // namespace normkern

#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(ns, key, library)               \
  static void print_signatures(normkern::Library);                       \
  static const int printed = (print_signatures(normkern::Library{}), 0); \
  static void print_signatures(normkern::Library library)

#define REGISTER_EXTENSION(ns)
