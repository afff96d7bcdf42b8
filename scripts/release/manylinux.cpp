// Private definitions of what recent C and C++ headers refer to and manylinux_2_28 lacks.
#include <new>
#include <sstream>

// glibc 2.32. Zero, for "there may be threads", is always a safe answer.
extern "C" {
char __libc_single_threaded = 0;
}
asm(".hidden __libc_single_threaded");

// libstdc++ 9.
template std::ostringstream::basic_ostringstream();
template std::stringstream::basic_stringstream();

namespace std {

// libstdc++ 11.
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
asm(".hidden _ZSt28__throw_bad_array_new_lengthv");

// libstdc++ 13, whose <iostream> names this only to demand that version for the standard streams.
void ios_base_library_init() { static const ios_base::Init streams; }
asm(".hidden _ZSt21ios_base_library_initv");

}  // namespace std
