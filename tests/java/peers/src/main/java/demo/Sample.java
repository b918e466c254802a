package demo;

/** The service under test. Its calls and replies are the text of {@link Message}. */
public interface Sample {
  /** Works for the call's delay, then replies. */
  String call(String call);

  /** As {@link #call}, behind arguments that a router has to skip. */
  String place(Order order, byte[] receipt, String call);

  /** Returns at once. After the call's delay, tells the listener its reply twice. */
  String subscribe(String call, Listener listener);

  /** A callback, which runs in the consumer. */
  interface Listener {
    String hear(String reply);
  }
}
