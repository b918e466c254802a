package demo;

import java.util.List;
import org.apache.dubbo.config.ArgumentConfig;
import org.apache.dubbo.config.MethodConfig;
import org.apache.dubbo.config.ServiceConfig;
import org.apache.dubbo.config.bootstrap.DubboBootstrap;

/** A provider, configured by {@code dubbo.*} properties. */
public final class Provider {
  private Provider() {}

  /** Takes its journal's path, then {@code GROUP/VERSION} for each export; either may be empty. */
  public static void main(String[] args) {
    Journal journal = new Journal(args[0]);
    Work work = new Work(journal);
    DubboBootstrap dubbo = DubboBootstrap.getInstance();
    for (String export : List.of(args).subList(1, args.length)) {
      ServiceConfig<Sample> sample = service(Sample.class, work, export);
      sample.setMethods(List.of(subscribe()));
      dubbo.service(sample);
      if ("tri".equals(System.getProperty("dubbo.protocol.name"))) {
        dubbo.service(service(Streams.class, work, export));
      }
    }
    dubbo.start();
    journal.note("ready");
    dubbo.await();
  }

  private static <T> ServiceConfig<T> service(Class<T> type, T work, String export) {
    ServiceConfig<T> service = new ServiceConfig<>();
    service.setInterface(type);
    service.setRef(work);
    String[] parts = export.split("/", -1);
    service.setGroup(parts[0].isEmpty() ? null : parts[0]);
    service.setVersion(parts[1].isEmpty() ? null : parts[1]);
    return service;
  }

  /** Declares the callback. */
  static MethodConfig subscribe() {
    ArgumentConfig listener = new ArgumentConfig();
    listener.setIndex(1);
    listener.setCallback(true);
    MethodConfig method = new MethodConfig();
    method.setName("subscribe");
    method.setArguments(List.of(listener));
    return method;
  }
}
