package demo;

import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.dubbo.common.stream.StreamObserver;

/** The ways to make a call. Each returns the call's last reply, or throws. */
final class Shapes {
  private static final Map<Long, Inbox> SUBSCRIPTIONS = new ConcurrentHashMap<>();

  /** One for the process, since a link carries one callback by default. */
  private static final Sample.Listener LISTENER =
      reply -> {
        // Another consumer's id is unknown here, so its callback fails.
        SUBSCRIPTIONS.get(Message.field(reply, "id")).items.add(reply);
        return reply;
      };

  private Shapes() {}

  static String call(String shape, Target target, String call) throws Exception {
    return switch (shape) {
      case "Unary" -> target.proxy(Sample.class).call(call);
      case "Complex" -> target.proxy(Sample.class).place(Order.sample(), new byte[70_000], call);
      case "Callback" -> callback(target.proxy(Sample.class), call);
      case "ServerStream" -> Stream.fromServer(target.proxy(Streams.class), call);
      case "BidiStream" -> Stream.bothWays(target.proxy(Streams.class), call);
      default -> throw new IllegalArgumentException("Dubbo has no call shape " + shape);
    };
  }

  private static String callback(Sample sample, String call) throws Exception {
    Inbox inbox = new Inbox();
    SUBSCRIPTIONS.put(Message.field(call, "id"), inbox);
    sample.subscribe(call, LISTENER);
    // The second comes only once the answer to the first has reached the provider.
    inbox.next();
    return inbox.next();
  }

  /** Replies, or the error that ended them. */
  private static class Inbox {
    final BlockingQueue<Object> items = new LinkedBlockingQueue<>();

    String next() throws Exception {
      Object item = items.poll(Long.getLong("dubbo.consumer.timeout"), TimeUnit.MILLISECONDS);
      if (item instanceof String reply) {
        return reply;
      }
      throw new IllegalStateException(item == null ? "no reply came" : item.toString());
    }
  }

  /** A class of its own, because Dubbo 2.7 has no streams and must never load it. */
  private static final class Stream extends Inbox implements StreamObserver<String> {
    private static final String END = "the end of the stream";

    static String fromServer(Streams streams, String call) throws Exception {
      Stream replies = new Stream();
      streams.serverStream(call, replies);
      String reply = null;
      for (int i = 0; i < Streams.LENGTH; i++) {
        reply = replies.next();
      }
      return replies.endAfter(reply);
    }

    static String bothWays(Streams streams, String call) throws Exception {
      Stream replies = new Stream();
      StreamObserver<String> calls = streams.bidiStream(replies);
      String reply = null;
      for (int i = 0; i < Streams.LENGTH; i++) {
        calls.onNext(call);
        reply = replies.next();
      }
      calls.onCompleted();
      return replies.endAfter(reply);
    }

    private String endAfter(String reply) throws Exception {
      if (!next().equals(END)) {
        throw new IllegalStateException("the stream has too many replies");
      }
      return reply;
    }

    @Override
    public void onNext(String reply) {
      items.add(reply);
    }

    @Override
    public void onError(Throwable error) {
      items.add(error);
    }

    @Override
    public void onCompleted() {
      items.add(END);
    }
  }
}
