// Comes before each binding file of the common library, whose functions the families call.
// -fvisibility=default is not enough: g++ would still hide any function that takes one of torch's
// stable types, because torch declares those hidden.
#pragma GCC visibility push(default)
