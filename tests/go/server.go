package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// serve answers calls and health checks. USR1 makes it NOT_SERVING, USR2 makes it SERVING again,
// and TERM stops it gracefully, with GOAWAY.
func serve(journal journal, address string) {
	listener := must(net.Listen("tcp", address))
	port := listener.Addr().(*net.TCPAddr).Port
	description := grpc.ServiceDesc{ServiceName: service}
	for name, shape := range shapes {
		shape.StreamName = name
		shape.Handler = func(_ any, stream grpc.ServerStream) error {
			return answer(stream, shape, journal, port)
		}
		description.Streams = append(description.Streams, shape)
	}
	server, checks := grpc.NewServer(), health.NewServer()
	server.RegisterService(&description, nil)
	checks.SetServingStatus(service, grpc_health_v1.HealthCheckResponse_SERVING)
	grpc_health_v1.RegisterHealthServer(server, checks)

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTERM)
	go func() {
		actions := map[os.Signal]func(){
			syscall.SIGUSR1: checks.Shutdown,
			syscall.SIGUSR2: checks.Resume,
			syscall.SIGTERM: server.GracefulStop,
		}
		for received := range signals {
			actions[received]()
		}
	}()
	journal.note("ready")
	if err := server.Serve(listener); err != nil {
		log.Fatal(err)
	}
}

func answer(stream grpc.ServerStream, shape grpc.StreamDesc, journal journal, port int) error {
	call := new(message)
	if err := stream.RecvMsg(call); err != nil {
		return err
	}
	journal.note("ran %d", field(call, "id"))
	reply := func() error {
		select {
		case <-time.After(time.Duration(field(call, "delay_ms")) * time.Millisecond):
			return stream.SendMsg(&message{Value: fmt.Sprintf("id=%d&provider=%d", field(call, "id"), port)})
		case <-stream.Context().Done():
			journal.note("cancelled %d", field(call, "id"))
			return stream.Context().Err()
		}
	}
	for i := 1; i < streamLength; i++ {
		if shape.ServerStreams {
			if err := reply(); err != nil {
				return err
			}
		}
		if shape.ClientStreams {
			if err := stream.RecvMsg(call); err != nil {
				return err
			}
		}
	}
	if shape.ClientStreams {
		if err := stream.RecvMsg(new(message)); !errors.Is(err, io.EOF) {
			return fmt.Errorf("the calls did not end: %v", err)
		}
	}
	return reply()
}
