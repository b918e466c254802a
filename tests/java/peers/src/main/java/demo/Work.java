package demo;

import java.util.concurrent.CompletableFuture;
import org.apache.dubbo.common.stream.StreamObserver;
import org.apache.dubbo.rpc.RpcContext;

/** What a provider does. It notes each call's id before it works on it. */
public class Work implements Sample, Streams {
  private final Journal journal;

  public Work(Journal journal) {
    this.journal = journal;
  }

  @Override
  public String call(String call) {
    begin(call);
    return reply(call) + serialization() + "\n";
  }

  @Override
  public String place(Order order, byte[] receipt, String call) {
    return call(call);
  }

  @Override
  public String subscribe(String call, Listener listener) {
    begin(call);
    CompletableFuture.runAsync(() -> listener.hear(listener.hear(reply(call))));
    return call;
  }

  @Override
  public void serverStream(String call, StreamObserver<String> replies) {
    begin(call);
    for (int i = 0; i < LENGTH; i++) {
      replies.onNext(reply(call));
    }
    replies.onCompleted();
  }

  @Override
  public StreamObserver<String> bidiStream(StreamObserver<String> replies) {
    return new StreamObserver<>() {
      private boolean begun;

      @Override
      public void onNext(String call) {
        if (!begun) {
          begin(call);
          begun = true;
        }
        replies.onNext(reply(call));
      }

      @Override
      public void onError(Throwable error) {
        replies.onError(error);
      }

      @Override
      public void onCompleted() {
        replies.onCompleted();
      }
    };
  }

  private void begin(String call) {
    journal.note("ran " + Message.field(call, "id"));
  }

  private static String reply(String call) {
    try {
      Thread.sleep(Message.field(call, "delay_ms"));
    } catch (InterruptedException e) {
      throw new IllegalStateException("the provider stopped in mid-call", e);
    }
    String port = System.getProperty("dubbo.protocol.port");
    return "id=" + Message.field(call, "id") + "&provider=" + port;
  }

  /** The id of the serialization that the running call arrived in. */
  @SuppressWarnings("deprecation") // No other accessor reaches it without a filter.
  private static String serialization() {
    Object id = RpcContext.getServiceContext().getInvocation().get("serialization_id");
    return id == null ? "" : "&serialization=" + id;
  }
}
