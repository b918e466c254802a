package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
)

const pauseAfterFailure = 20 * time.Millisecond

// ids are unique across processes.
var ids atomic.Uint64

// A job is goroutines that call until told to stop, and note each outcome.
type job struct {
	journal journal
	link    *grpc.ClientConn
	shape   string
	delay   string
	timeout time.Duration
	stopped atomic.Bool
}

// obey runs commands until they end. TARGET is ADDRESS[?timeout=MS].
//
//	start JOURNAL TARGET SHAPE DELAY_MS THREADS CALLS
//	stop JOURNAL
func obey(commands io.Reader, authorities []string) {
	ids.Store(uint64(os.Getpid()) << 32)
	security := insecure.NewCredentials()
	if len(authorities) > 0 {
		security = must(credentials.NewClientTLSFromFile(authorities[0], "localhost"))
	}
	links, jobs := map[string]*grpc.ClientConn{}, map[string]*job{}
	for lines := bufio.NewScanner(commands); lines.Scan(); {
		words := strings.Split(lines.Text(), "\t")
		if words[0] == "stop" {
			jobs[words[1]].stopped.Store(true)
			continue
		}
		address, query, _ := strings.Cut(words[2], "?")
		if links[address] == nil {
			links[address] = must(grpc.NewClient("passthrough:///"+address,
				grpc.WithTransportCredentials(security), grpc.WithDisableRetry(), grpc.WithNoProxy()))
		}
		j := &job{journal: openJournal(words[1]), link: links[address], shape: words[3], delay: words[4], timeout: time.Minute}
		if timeout := must(url.ParseQuery(query)).Get("timeout"); timeout != "" {
			j.timeout = must(time.ParseDuration(timeout + "ms"))
		}
		jobs[words[1]] = j
		go j.run(must(strconv.Atoi(words[5])), must(strconv.Atoi(words[6])))
	}
}

func (j *job) run(threads, calls int) {
	defer j.journal.Close()
	var running sync.WaitGroup
	for range threads {
		running.Go(func() {
			for i := 0; i < calls && !j.stopped.Load(); i++ {
				id, via := ids.Add(1), new(peer.Peer)
				if reply, err := j.call(id, via); err != nil {
					j.journal.note("failed %d %v", id, err)
					time.Sleep(pauseAfterFailure)
				} else {
					j.journal.note("answered %d %d %d 0", id, field(reply, "provider"), via.Addr.(*net.TCPAddr).Port)
				}
			}
		})
	}
	running.Wait()
	j.journal.note("done")
}

// call returns the last reply. The sides of a bidirectional stream take turns.
func (j *job) call(id uint64, via *peer.Peer) (*message, error) {
	shape := shapes[j.shape]
	ctx, cancel := context.WithTimeout(context.Background(), j.timeout)
	defer cancel()
	stream, err := j.link.NewStream(ctx, &shape, "/"+service+"/"+j.shape, grpc.Peer(via))
	if err != nil {
		return nil, err
	}
	reply := new(message)
	for i := range streamLength {
		last := i == streamLength-1
		if shape.ClientStreams || i == 0 {
			// A failed send leaves its cause to the next receive.
			_ = stream.SendMsg(&message{Value: fmt.Sprintf("id=%d&delay_ms=%s", id, j.delay)})
		}
		if last {
			_ = stream.CloseSend()
		}
		if shape.ServerStreams || last {
			if err := stream.RecvMsg(reply); err != nil {
				return nil, err
			}
			if field(reply, "id") != id {
				return nil, fmt.Errorf("another call's reply: %v", reply)
			}
		}
	}
	if shape.ServerStreams {
		if err := stream.RecvMsg(new(message)); !errors.Is(err, io.EOF) {
			return nil, fmt.Errorf("the replies did not end: %v", err)
		}
	}
	return reply, nil
}
