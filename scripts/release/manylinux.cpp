// Private definitions of what recent C and C++ headers refer to and manylinux_2_28 lacks.
#include <cstring>
#include <new>
#include <sstream>

// glibc 2.32. Zero, for "there may be threads", is always a safe answer.
extern "C" {
char __libc_single_threaded = 0;
}
asm(".hidden __libc_single_threaded");

// glibc 2.34 moved dlsym. torch's headers call it to find these two, which torch 2.13 added, and
// do without any function that it does not find.
extern "C" {
[[gnu::weak]] const char* torch_exception_get_what();
[[gnu::weak]] const char* torch_exception_get_what_without_backtrace();

void* dlsym(void*, const char* name) {
  if (!std::strcmp(name, "torch_exception_get_what")) {
    return reinterpret_cast<void*>(torch_exception_get_what);
  }
  if (!std::strcmp(name, "torch_exception_get_what_without_backtrace")) {
    return reinterpret_cast<void*>(torch_exception_get_what_without_backtrace);
  }
  return nullptr;
}
}
asm(".hidden dlsym");

// libstdc++ 9.
template std::ostringstream::basic_ostringstream();
template std::stringstream::basic_stringstream();

// libstdc++ 11, for the members that C++20 added.
template class std::basic_stringbuf<char>;

namespace std {

// libstdc++ 11.
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
asm(".hidden _ZSt28__throw_bad_array_new_lengthv");

// libstdc++ 13, whose <iostream> names this only to demand that version for the standard streams.
void ios_base_library_init() { static const ios_base::Init streams; }
asm(".hidden _ZSt21ios_base_library_initv");

}  // namespace std
