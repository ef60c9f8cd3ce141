// A DTLS 1.2 server and client with connection ids (RFC 9146), on Mbed TLS.
//
//   ulb-dtls server NAME PORT [SERVER_ID]     without a server id, its connection ids are all random
//   ulb-dtls device ADDRESS PORT              shakes hands, then speaks once for each line of its input
//   ulb-dtls client ADDRESS PORT SOURCE...    shakes hands once, then speaks from each source in turn
//
// The server answers as the echo backend does, and a moment later writes again, unasked.

#include <arpa/inet.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include <mbedtls/net_sockets.h>
#include <mbedtls/ssl.h>
#include <mbedtls/timing.h>
#include <psa/crypto.h>

// As in deploy/examples/dtls.yaml.
enum { ID_LENGTH = 6 };
enum { TIMEOUT_MS = 20000 };
// The server keeps the latest so many.
enum { SESSIONS = 16 };
enum { NO_SERVER_ID = -1 };

#define CHECK(call) check((call), #call)

struct session {
    mbedtls_ssl_context ssl;
    mbedtls_timing_delay_context timer;
    unsigned char id[ID_LENGTH];
    struct sockaddr_in6 peer;
};

static mbedtls_ssl_config config;
static struct session sessions[SESSIONS];
static mbedtls_net_context net = {.fd = -1};

static int check(int result, const char *call) {
    if (result < 0) {
        fprintf(stderr, "%s failed with -0x%04x\n", call, (unsigned)-result);
        exit(1);
    }
    return result;
}

static int fill_randomly(void *unused, unsigned char *bytes, size_t length) {
    (void)unused;
    return getrandom(bytes, length, 0) == (ssize_t)length ? 0 : -1;
}

static void set_up(int role, size_t id_length) {
    static const unsigned char key[16] = "known to anyone", identity[] = "device";
    static const int suites[] = {MBEDTLS_TLS_PSK_WITH_AES_128_CCM_8, 0};
    CHECK(psa_crypto_init());
    mbedtls_ssl_config_init(&config);
    CHECK(mbedtls_ssl_config_defaults(&config, role, MBEDTLS_SSL_TRANSPORT_DATAGRAM, MBEDTLS_SSL_PRESET_DEFAULT));
    mbedtls_ssl_conf_rng(&config, fill_randomly, NULL);
    mbedtls_ssl_conf_ciphersuites(&config, suites);
    mbedtls_ssl_conf_dtls_cookies(&config, NULL, NULL, NULL);
    CHECK(mbedtls_ssl_conf_psk(&config, key, sizeof key, identity, sizeof identity - 1));
    CHECK(mbedtls_ssl_conf_cid(&config, id_length, MBEDTLS_SSL_UNEXPECTED_CID_IGNORE));
    // The first timeout is also the last, so no flight is sent twice and a lost packet fails the test.
    mbedtls_ssl_conf_handshake_timeout(&config, TIMEOUT_MS, TIMEOUT_MS);
    if (role == MBEDTLS_SSL_IS_CLIENT) {
        mbedtls_ssl_conf_read_timeout(&config, TIMEOUT_MS);
    }
    for (struct session *it = sessions; it < sessions + SESSIONS; it++) {
        mbedtls_ssl_init(&it->ssl);
        CHECK(mbedtls_ssl_setup(&it->ssl, &config));
        mbedtls_ssl_set_timer_cb(&it->ssl, &it->timer, mbedtls_timing_set_delay, mbedtls_timing_get_delay);
    }
}

static unsigned char datagram[2048];
static size_t unread;

static int send_to_peer(void *session, const unsigned char *bytes, size_t length) {
    const struct sockaddr_in6 *peer = &((struct session *)session)->peer;
    return sendto(net.fd, bytes, length, 0, (const struct sockaddr *)peer, sizeof *peer);
}

static int take_datagram(void *unused, unsigned char *bytes, size_t room) {
    (void)unused;
    size_t length = unread < room ? unread : room;
    memcpy(bytes, datagram, length);
    unread = 0;
    return length > 0 ? (int)length : MBEDTLS_ERR_SSL_WANT_READ;
}

static int is_client_hello(void) {
    return unread > 13 && datagram[0] == MBEDTLS_SSL_MSG_HANDSHAKE && datagram[4] == 0 &&
           datagram[13] == MBEDTLS_SSL_HS_CLIENT_HELLO;
}

static struct session *start_session(int server_id, const struct sockaddr_in6 *sender) {
    static unsigned started;
    struct session *it = &sessions[started++ % SESSIONS];
    it->peer = *sender;
    CHECK(fill_randomly(NULL, it->id, ID_LENGTH));
    if (server_id != NO_SERVER_ID) {
        it->id[0] = server_id;
    }
    CHECK(mbedtls_ssl_session_reset(&it->ssl));
    CHECK(mbedtls_ssl_set_cid(&it->ssl, MBEDTLS_SSL_CID_ENABLED, it->id, ID_LENGTH));
    mbedtls_ssl_set_bio(&it->ssl, it, send_to_peer, take_datagram, NULL);
    return it;
}

// By the datagram's connection id if it has one, and else by its sender.
static struct session *find_session(const struct sockaddr_in6 *sender) {
    int has_id = unread >= 11 + ID_LENGTH && datagram[0] == MBEDTLS_SSL_MSG_CID;
    for (struct session *it = sessions; it < sessions + SESSIONS && it->peer.sin6_port != 0; it++) {
        if (has_id ? memcmp(it->id, datagram + 11, ID_LENGTH) == 0 : memcmp(&it->peer, sender, sizeof *sender) == 0) {
            return it;
        }
    }
    return NULL;
}

static void say(struct session *session, const char *name, const char *text) {
    char address[INET6_ADDRSTRLEN], line[512];
    inet_ntop(AF_INET6, &session->peer.sin6_addr, address, sizeof address);
    snprintf(line, sizeof line, "%s [%s]:%d %s", name, address, ntohs(session->peer.sin6_port), text);
    CHECK(mbedtls_ssl_write(&session->ssl, (unsigned char *)line, strlen(line)));
}

static void serve(const char *name, int port, int server_id) {
    struct sockaddr_in6 own = {.sin6_family = AF_INET6, .sin6_port = htons(port)}, sender;
    net.fd = CHECK(socket(AF_INET6, SOCK_DGRAM, 0));
    CHECK(bind(net.fd, (struct sockaddr *)&own, sizeof own));
    set_up(MBEDTLS_SSL_IS_SERVER, ID_LENGTH);
    puts("listening");
    for (;;) {
        socklen_t size = sizeof sender;
        unread = CHECK(recvfrom(net.fd, datagram, sizeof datagram, 0, (struct sockaddr *)&sender, &size));
        struct session *session = is_client_hello() ? start_session(server_id, &sender) : find_session(&sender);
        char text[256] = {0};
        // Only a record that is new and authentic may change the peer's address.
        if (session != NULL && mbedtls_ssl_read(&session->ssl, (unsigned char *)text, sizeof text - 1) > 0) {
            session->peer = sender;
            say(session, name, text);
            usleep(5000);
            say(session, name, "unasked");
        }
    }
}

static struct addrinfo *parse(const char *address, const char *port) {
    struct addrinfo hints = {.ai_socktype = SOCK_DGRAM, .ai_flags = AI_NUMERICHOST}, *found;
    CHECK(getaddrinfo(address, port, &hints, &found));
    return found;
}

// The earlier socket stays open, so that the new one has another port.
static void move_to(const struct addrinfo *source, const struct addrinfo *server) {
    net.fd = CHECK(socket(source->ai_family, SOCK_DGRAM, 0));
    CHECK(bind(net.fd, source->ai_addr, source->ai_addrlen));
    CHECK(connect(net.fd, server->ai_addr, server->ai_addrlen));
}

static mbedtls_ssl_context *shake_hands(void) {
    mbedtls_ssl_context *ssl = &sessions[0].ssl;
    set_up(MBEDTLS_SSL_IS_CLIENT, 0);
    CHECK(mbedtls_ssl_set_cid(ssl, MBEDTLS_SSL_CID_ENABLED, NULL, 0));
    mbedtls_ssl_set_bio(ssl, &net, mbedtls_net_send, NULL, mbedtls_net_recv_timeout);
    CHECK(mbedtls_ssl_handshake(ssl));
    return ssl;
}

// Prints the server's two records.
static void speak(mbedtls_ssl_context *ssl) {
    CHECK(mbedtls_ssl_write(ssl, (const unsigned char *)"hello", 5));
    for (int record = 0; record < 2; record++) {
        char text[512] = {0};
        CHECK(mbedtls_ssl_read(ssl, (unsigned char *)text, sizeof text - 1));
        puts(text);
    }
}

static void roam(const struct addrinfo *server, char **sources) {
    mbedtls_ssl_context *ssl = NULL;
    for (char **source = sources; *source != NULL; source++) {
        move_to(parse(*source, NULL), server);
        ssl = ssl != NULL ? ssl : shake_hands();
        speak(ssl);
    }
}

static void speak_on_request(const struct addrinfo *server) {
    net.fd = CHECK(socket(server->ai_family, SOCK_DGRAM, 0));
    CHECK(connect(net.fd, server->ai_addr, server->ai_addrlen));
    mbedtls_ssl_context *ssl = shake_hands();
    while (getchar() == '\n') {
        speak(ssl);
    }
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    // A container's first process gets no default action for a signal.
    signal(SIGTERM, _exit);
    if ((count == 4 || count == 5) && strcmp(arguments[1], "server") == 0) {
        serve(arguments[2], atoi(arguments[3]), count == 5 ? atoi(arguments[4]) : NO_SERVER_ID);
    } else if (count == 4 && strcmp(arguments[1], "device") == 0) {
        speak_on_request(parse(arguments[2], arguments[3]));
    } else if (count >= 5 && strcmp(arguments[1], "client") == 0) {
        roam(parse(arguments[2], arguments[3]), arguments + 4);
    } else {
        fputs("usage: ulb-dtls server NAME PORT [SERVER_ID] | device ADDRESS PORT | client ADDRESS PORT SOURCE...\n", stderr);
        return 2;
    }
    return 0;
}
