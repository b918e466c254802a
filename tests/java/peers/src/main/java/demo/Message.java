package demo;

/** Calls and replies are one line of fields, such as {@code id=7&delay_ms=20}. */
final class Message {
  private Message() {}

  static String call(long id, long delayMillis) {
    return "id=" + id + "&delay_ms=" + delayMillis + "\n";
  }

  /** The value of a field, or 0. */
  static long field(String message, String name) {
    for (String field : message.split("[&\n]")) {
      if (field.startsWith(name + "=")) {
        return Long.parseLong(field.substring(name.length() + 1));
      }
    }
    return 0;
  }
}
