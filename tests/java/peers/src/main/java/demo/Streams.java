package demo;

import org.apache.dubbo.common.stream.StreamObserver;

/** The streaming calls, which only Triple carries. */
public interface Streams {
  /** How many replies a stream carries. */
  int LENGTH = 3;

  /** Replies {@link #LENGTH} times, each after the call's delay. */
  void serverStream(String call, StreamObserver<String> replies);

  /** Replies to each message after its delay. */
  StreamObserver<String> bidiStream(StreamObserver<String> replies);
}
