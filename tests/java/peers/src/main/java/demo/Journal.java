package demo;

import java.io.FileNotFoundException;
import java.io.FileOutputStream;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;

/** A file that the test reads. Each line is one write, so it outlives {@code kill -9}. */
public final class Journal implements AutoCloseable {
  private final PrintStream file;

  /** Opens a file to append to. */
  public Journal(String path) {
    try {
      file = new PrintStream(new FileOutputStream(path, true));
    } catch (FileNotFoundException e) {
      throw new UncheckedIOException(e);
    }
  }

  /** Appends one line. */
  public void note(String line) {
    file.writeBytes((line.replace('\n', ' ') + "\n").getBytes(StandardCharsets.UTF_8));
  }

  @Override
  public void close() {
    file.close();
  }
}
