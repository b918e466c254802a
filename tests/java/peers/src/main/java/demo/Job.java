package demo;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;

/** Threads that call until told to stop, and note each outcome. */
final class Job {
  /** Ids are unique across processes. */
  private static final AtomicLong IDS = new AtomicLong(ProcessHandle.current().pid() << 32);

  private static final long PAUSE_AFTER_FAILURE_MILLIS = 20;

  private final Journal journal;
  private final Target target;
  private final String shape;
  private final long delayMillis;
  private volatile boolean stopped;

  Job(Journal journal, Target target, String shape, long delayMillis) {
    this.journal = journal;
    this.target = target;
    this.shape = shape;
    this.delayMillis = delayMillis;
  }

  /** Makes {@code calls} calls on each of {@code threads} threads, and waits for them. */
  void run(int threads, long calls) {
    List<Thread> running = new ArrayList<>();
    for (int i = 0; i < threads; i++) {
      running.add(new Thread(() -> repeat(calls)));
    }
    running.forEach(Thread::start);
    try (journal) {
      for (Thread thread : running) {
        thread.join();
      }
      journal.note("done");
    } catch (InterruptedException e) {
      throw new IllegalStateException(e);
    }
  }

  void stop() {
    stopped = true;
  }

  private void repeat(long calls) {
    try {
      for (long i = 0; i < calls && !stopped; i++) {
        if (!call(IDS.incrementAndGet())) {
          Thread.sleep(PAUSE_AFTER_FAILURE_MILLIS);
        }
      }
    } catch (InterruptedException e) {
      throw new IllegalStateException(e);
    }
  }

  private boolean call(long id) {
    try {
      String reply = Shapes.call(shape, target, Message.call(id, delayMillis));
      if (Message.field(reply, "id") != id) {
        throw new IllegalStateException("another call's reply: " + reply);
      }
      journal.note(
          String.format(
              "answered %d %d %d %d",
              id,
              Message.field(reply, "provider"),
              Via.PORT.get(),
              Message.field(reply, "serialization")));
      return true;
    } catch (Exception | LinkageError e) {
      journal.note("failed " + id + " " + e);
      return false;
    }
  }
}
