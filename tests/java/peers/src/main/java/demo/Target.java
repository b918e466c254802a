package demo;

import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Collectors;
import org.apache.dubbo.config.ReferenceConfig;

/** Where calls go: {@code URL[;URL...][?QUERY]}, or {@code registry[?QUERY]}. */
final class Target {
  /** What a registry would have told the consumer about the callback. */
  private static final String CALLBACK = "methods=call,place,subscribe&subscribe.1.callback=true";

  private final String addresses;
  private final String query;
  private final Map<Class<?>, Object> proxies = new ConcurrentHashMap<>();

  Target(String text) {
    String[] parts = text.split("\\?", 2);
    addresses = parts[0];
    query = parts.length > 1 ? parts[1] : "";
  }

  <T> T proxy(Class<T> type) {
    return type.cast(proxies.computeIfAbsent(type, this::refer));
  }

  private Object refer(Class<?> type) {
    Map<String, String> parameters = new HashMap<>();
    for (String parameter : query.split("&")) {
      String[] pair = parameter.split("=", 2);
      if (pair.length == 2) {
        parameters.put(pair[0], pair[1]);
      }
    }
    ReferenceConfig<Object> reference = new ReferenceConfig<>();
    reference.setInterface(type);
    reference.setGroup(parameters.remove("group"));
    reference.setVersion(parameters.remove("version"));
    reference.setParameters(parameters);
    if (type == Sample.class) {
      reference.setMethods(List.of(Provider.subscribe()));
    }
    if (!addresses.equals("registry")) {
      String suffix = "?" + query + (type == Sample.class ? "&" + CALLBACK : "");
      reference.setUrl(
          Arrays.stream(addresses.split(";"))
              .map(url -> url + suffix)
              .collect(Collectors.joining(";")));
    }
    // Dubbo's own set-up is not safe to run twice at once.
    synchronized (Target.class) {
      return reference.get();
    }
  }
}
