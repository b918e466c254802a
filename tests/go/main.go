// Command grpcpeer is a gRPC server and client for the tests, built on grpc-go.
//
//	grpcpeer server JOURNAL ADDRESS
//	grpcpeer client [CA_FILE]
package main

import (
	"fmt"
	"log"
	"net/url"
	"os"
	"strconv"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const (
	service = "demo.Sample"
	// streamLength is how many messages the streaming side of a call sends.
	streamLength = 3
)

// shapes holds the service's methods, each named for its shape.
var shapes = map[string]grpc.StreamDesc{
	"Unary":        {},
	"ServerStream": {ServerStreams: true},
	"ClientStream": {ClientStreams: true},
	"BidiStream":   {ServerStreams: true, ClientStreams: true},
}

// A message is one line of fields, such as "id=7&delay_ms=20".
type message = wrapperspb.StringValue

// field returns the value of a message's field, or 0.
func field(m *message, name string) uint64 {
	fields, _ := url.ParseQuery(m.GetValue())
	value, _ := strconv.ParseUint(fields.Get(name), 10, 64)
	return value
}

// A journal is a file that the test reads. Each line is one write, so it outlives kill -9.
type journal struct{ *os.File }

func openJournal(path string) journal {
	return journal{must(os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))}
}

func (j journal) note(format string, args ...any) {
	must(j.WriteString(strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", " ") + "\n"))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 3 && args[0] == "server":
		serve(openJournal(args[1]), args[2])
	case len(args) >= 1 && args[0] == "client":
		obey(os.Stdin, args[1:])
	default:
		log.Fatal("usage: grpcpeer server JOURNAL ADDRESS | client [CA_FILE]")
	}
}
