/* Orthanc and DCMTK's servers always listen on every address. Preloaded, this keeps them on loopback. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, __CONST_SOCKADDR_ARG given, socklen_t length) {
    const struct sockaddr *address = given.__sockaddr__;
    struct sockaddr_in local;
    if (address->sa_family == AF_INET) {
        local = *given.__sockaddr_in__;
        local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        address = (const struct sockaddr *)&local;
    }
    return syscall(SYS_bind, socket, address, length);
}
